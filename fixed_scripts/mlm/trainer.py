"""Trainer, with saves that survive a kill and steps that repeat exactly after one."""

import inspect
import logging
import re
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import SequentialSampler
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback

from fixed_scripts.common import progress, rng
from fixed_scripts.common.errors import InputError, Stopped, TrainingError
from fixed_scripts.common.ranks import Ranks
from fixed_scripts.common.recovery import Signals
from fixed_scripts.mlm import models
from fixed_scripts.mlm.batches import Positions, mix
from fixed_scripts.mlm.folders import Folders, best_beside, seal

logger = logging.getLogger("training")

# torch, safetensors and tokenizers each hide an OSError in an error of their own.
_WRITE_FAILURE = re.compile(r"inline_container|iostream error|I/?O ?error|os error", re.IGNORECASE)


class _AlreadyComplete(Exception):
    """Resumed at its last step, Trainer would take one more."""


class SafeTrainer(Trainer):  # type: ignore[misc]
    """The overridden private methods pass their arguments on, since releases change them."""

    def __init__(
        self, *, folders: Folders, ranks: Ranks, signals: Signals, interval: float, **usual: Any
    ) -> None:
        if "processing_class" in inspect.signature(Trainer.__init__).parameters:  # its later name
            usual["processing_class"] = usual.pop("tokenizer")
        super().__init__(**usual)
        self._folders, self._ranks, self._signals = folders, ranks, signals
        self._interval = interval
        self._stack = ExitStack()
        self._begun = self._staging = self._epoch_over = False
        self._saved_step, self._save_failure, self._last_save = -1, "", time.monotonic()
        self._loss = torch.tensor(torch.nan)
        for printer in (PrinterCallback, ProgressCallback):
            self.remove_callback(printer)
        self.add_callback(_Events(self))

    def finish(self, checkpoint: Path | None) -> dict[str, float]:
        """Trains to the last step and writes the model. Gives the metrics, if it took a step."""
        metrics: dict[str, float] = {}
        self._best_so_far = checkpoint and best_beside(checkpoint)
        try:
            with self._stack:
                metrics = self.train(checkpoint and str(checkpoint)).metrics
        except _AlreadyComplete:
            self.is_in_train = False
            if self.args.load_best_model_at_end and self.state.best_model_checkpoint:
                self._load_best_model()
        except (AssertionError, ValueError) as error:
            if self._begun or not self.is_deepspeed_enabled:
                raise
            raise InputError(f"DeepSpeed cannot start with its --deepspeed file: {error}") from None

        def export() -> None:
            self.save_model(str(self._folders.staging / "model"))

        failure = self._attempt(export, collective=self._sharded) or self._attempt(
            self._folders.publish_model, first_only=True
        )
        self._ranks.first(self._folders.clear_staging)
        if failure:
            raise TrainingError(f"could not write the model to {self._folders.output}: {failure}")
        return metrics

    def begin_training(self) -> None:
        state, ranks, self._begun = self.state, self._ranks, True
        state.best_model_checkpoint = self._best_so_far or state.best_model_checkpoint
        logger.info(
            "%d rank(s) on %s%s, at step %d of %d",
            ranks.size,
            self.args.device.type,
            f" with ZeRO-{self.deepspeed.zero_optimization_stage()}" if self.deepspeed else "",
            state.global_step,
            state.max_steps,
        )
        if state.global_step >= state.max_steps:
            raise _AlreadyComplete
        shown = ranks.rank == 0 and not self.args.disable_tqdm
        bar = progress.showing(state.max_steps, state.global_step, enabled=shown)
        self._report = self._stack.enter_context(bar)
        # Only now: until there is progress to lose, these should simply end the process.
        self._signals.listen(signal.SIGTERM, self._stack)
        self._signals.listen(signal.SIGINT, self._stack)
        self._last_save = time.monotonic()

    def begin_epoch(self) -> None:
        self._positions.epoch, self._epoch_over = int(self.state.epoch or 0), False

    def begin_step(self) -> None:
        # Loaders and evaluation draw from the generators too, and a resumed run skips some of that.
        rng.seed(mix(self.args.seed, self._ranks.rank, self.state.global_step))

    def end_step(self) -> None:
        state = self.state
        self._report(
            state.global_step,
            lambda: (
                f"step {state.global_step}/{state.max_steps}, epoch {state.epoch:.2f}, "
                f"loss: {self._loss.item():.4f}"
            ),
        )

    def end_epoch(self) -> None:
        self._epoch_over = True

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        result = super().compute_loss(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            self._loss = result.detach()
        return result

    def _get_train_sampler(self, *_: Any) -> Positions:
        args, examples = self.args, self.train_dataset
        size = self._train_batch_size * args.gradient_accumulation_steps * self._ranks.size
        examples.step_size = size
        self._positions = Positions(len(examples), size, drop_last=args.dataloader_drop_last)
        return self._positions

    def _get_eval_sampler(self, examples: Any) -> SequentialSampler:
        """Trainer's own, when it groups by length, would hold every example's length."""
        return SequentialSampler(examples)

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

    def _save_rng_state(self, *_: Any) -> None:
        """Each step seeds the generators, so there is nothing to save."""

    def _load_rng_state(self, *_: Any) -> None:
        """Each step seeds the generators, so there is nothing to load."""

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """Trainer calls it after each step, and once more at the end of an epoch."""
        super()._maybe_log_save_evaluate(*args, **kwargs)
        state, signals = self.state, self._signals
        last = state.global_step >= state.max_steps
        if (last or float(state.epoch).is_integer()) and not self._epoch_over:
            return  # a run that resumed from here would miss the epoch's evaluation
        due = signals.save or time.monotonic() - self._last_save >= self._interval
        # A signal or the clock reaches one rank first, and all must save at the same step.
        save, stop = self._ranks.largest([int(due), signals.stop])
        if (save or stop or last) and self._saved_step != state.global_step:
            self._save_checkpoint(self.model_wrapped, None, scheduled=False)
        if (stop or last) and self._save_failure:
            raise TrainingError(self._save_failure)
        if stop and not last:
            raise Stopped(stop)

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


class _Events(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: SafeTrainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._trainer.begin_training()

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._trainer.begin_epoch()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._trainer.begin_step()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._trainer.end_step()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._trainer.end_epoch()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        logger.info("%s", ", ".join(f"{name}: {value:.6g}" for name, value in logs.items()))
