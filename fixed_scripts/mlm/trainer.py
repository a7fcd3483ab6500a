"""Trainer's loop: when it saves or stops, and steps that repeat exactly after a kill."""

import inspect
import logging
import signal
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import SequentialSampler
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback

from fixed_scripts.common import progress, rng
from fixed_scripts.common.errors import InputError, Stopped, TrainingError
from fixed_scripts.mlm.batches import Positions, mix
from fixed_scripts.mlm.folders import best_beside
from fixed_scripts.mlm.storing import StoringTrainer

logger = logging.getLogger("training")


class _AlreadyComplete(Exception):
    """Resumed at its last step, Trainer would take one more."""


class SafeTrainer(StoringTrainer):
    def __init__(self, *, interval: float, **usual: Any) -> None:
        if "processing_class" in inspect.signature(Trainer.__init__).parameters:  # its later name
            usual["processing_class"] = usual.pop("tokenizer")
        try:
            super().__init__(**usual)
        except (ImportError, RuntimeError) as error:
            if "install" not in str(error):  # as for a logger that --report_to names
                raise
            raise InputError(f"Trainer cannot start: {error}") from None
        self._interval = interval
        self._stack = ExitStack()
        self._begun = self._epoch_over = False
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
        except (AssertionError, ImportError, ValueError) as error:
            if self._begun:
                raise
            given = " with its --deepspeed file" * self.is_deepspeed_enabled
            raise InputError(f"Trainer cannot start{given}: {error}") from None
        self._write_model()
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
