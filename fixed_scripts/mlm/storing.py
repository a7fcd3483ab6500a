"""Trainer, with saves that appear whole on every rank or not at all."""

import logging
import re
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import Trainer

from fixed_scripts.common.errors import TrainingError
from fixed_scripts.common.ranks import Ranks
from fixed_scripts.common.recovery import Signals
from fixed_scripts.mlm import models
from fixed_scripts.mlm.folders import Folders, seal

logger = logging.getLogger("training")

# torch, safetensors and tokenizers each hide an OSError in an error of their own.
_WRITE_FAILURE = re.compile(r"inline_container|iostream error|I/?O ?error|os error", re.IGNORECASE)


class StoringTrainer(Trainer):  # type: ignore[misc]
    """The overridden private methods pass their arguments on, since releases change them."""

    def __init__(self, *, folders: Folders, ranks: Ranks, signals: Signals, **usual: Any) -> None:
        super().__init__(**usual)
        self._folders, self._ranks, self._signals = folders, ranks, signals
        self._staging = False
        self._saved_step, self._save_failure, self._last_save = -1, "", time.monotonic()

    def _load_from_checkpoint(self, folder: str, *args: Any, **kwargs: Any) -> None:
        if self._sharded:
            super()._load_from_checkpoint(folder, *args, **kwargs)
        else:
            models.restore(self.model, folder)

    def _load_best_model(self) -> None:
        if self._sharded:
            super()._load_best_model()
        else:
            models.restore(self.model, self.state.best_model_checkpoint)

    def _write_model(self) -> None:
        def export() -> None:
            self.save_model(str(self._folders.staging / "model"))

        failure = self._attempt(export, collective=self._sharded) or self._attempt(
            self._folders.publish_model, first_only=True
        )
        self._ranks.first(self._folders.clear_staging)
        if failure:
            raise TrainingError(f"could not write the model to {self._folders.output}: {failure}")

    def _get_output_dir(self, *args: Any, **kwargs: Any) -> Any:
        if self._staging:
            return str(self._folders.staging)
        return super()._get_output_dir(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, scheduled: bool = True, **kwargs: Any) -> None:
        folders, ranks, state = self._folders, self._ranks, self.state
        step, best, write = state.global_step, state.best_model_checkpoint, super()._save_checkpoint
        target = folders.at(step)
        staged = folders.staging / target.name
        self._signals.save = False
        if ranks.largest([int(not _is_finite(self.model))])[0]:
            raise TrainingError(
                f"the weights are not finite at step {step}; earlier checkpoints are kept"
            )

        def stage() -> None:
            staged.mkdir(parents=True, exist_ok=True)
            self._staging = True
            try:
                write(*args, **kwargs)
            finally:
                self._staging = False
            if state.best_model_checkpoint == str(staged):
                # Which model wins must not depend on the clock.
                state.best_model_checkpoint = str(target) if scheduled else best
                if ranks.rank == 0:
                    state.save_to_json(str(staged / "trainer_state.json"))

        def publish() -> None:
            folders.publish(step, checksums, scheduled=scheduled)
            folders.prune(state.best_model_checkpoint)

        checksums: dict[str, int] = {}
        # Once there is a best model, Trainer's save has a barrier in it.
        failure = self._attempt(stage, collective=self._sharded or state.best_metric is not None)
        failure = failure or self._attempt(
            lambda: checksums.update(seal(staged, ranks.rank, ranks.size))
        )
        for share in ranks.gather(dict(checksums)):
            checksums |= share
        failure = failure or self._attempt(publish, first_only=True)
        ranks.first(folders.clear_staging)

        self._saved_step, self._last_save = step, time.monotonic()
        self._save_failure = failure and (
            f"could not save step {step} in {folders.output}: {failure}. Earlier checkpoints are "
            "whole."
        )
        if not failure:
            logger.info("saved %s", target)
        elif ranks.rank == 0:  # training goes on: by the next save there may be room again
            logger.error("%s", self._save_failure)
        if failure:
            state.best_model_checkpoint = best

    @property
    def _sharded(self) -> bool:
        return bool(self.is_deepspeed_enabled or self.is_fsdp_enabled)

    def _attempt(
        self, write: Callable[[], None], *, collective: bool = False, first_only: bool = False
    ) -> str:
        """Tells every rank why a write failed on any of them."""
        failure = ""
        try:
            if self._ranks.rank == 0 or not first_only:
                write()
        except Exception as error:
            if not (isinstance(error, OSError) or _WRITE_FAILURE.search(str(error))):
                raise
            failure = getattr(error, "strerror", "") or f"is the disk full? ({error})"
            if collective and self._ranks.size > 1:  # the others are waiting inside it
                raise TrainingError(
                    f"could not write to {self._folders.output}: {failure}. Earlier checkpoints "
                    "are whole."
                ) from None
        return next(filter(None, self._ranks.gather(failure)), "")


def _is_finite(model: torch.nn.Module) -> bool:
    """This rank's part of the weights, which ZeRO-3 and FSDP each keep in their own place."""
    parts: list[Any] = [getattr(weight, "ds_tensor", weight) for weight in model.parameters()]
    return all(
        (part.to_local() if hasattr(part, "to_local") else part).isfinite().all() for part in parts
    )
