"""When a run saves, and how it resumes. Restarting it is torchrun's or the scheduler's job."""

import logging
import signal
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import FrameType
from typing import Any, Protocol, Self

from fixed_scripts.common import rng, saving
from fixed_scripts.common.checkpoints import Checkpoints
from fixed_scripts.common.errors import Stopped, TrainingError
from fixed_scripts.common.ranks import Ranks

DEFAULT_INTERVAL = 300.0

logger = logging.getLogger("training")

Export = Callable[[dict[str, Any]], None]
"""Writes a script's own output files from a saved state."""


class Stateful(Protocol):
    step: int

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def restore(training: Stateful, checkpoints: Checkpoints, path: Path, ranks: Ranks) -> None:
    content = checkpoints.load(path)
    # A copy, or the optimizer would go on using the mapped file.
    training.load_state_dict(saving.snapshot(content["state"]))
    rng.restore(content["rng"][ranks.rank], ranks.device)
    logger.info("resumed from %s", path)


class Signals:
    """Notes SIGUSR1 (save), and SIGTERM or SIGINT (save and stop), for the end of the step."""

    def __init__(self) -> None:
        self.save = False
        self.stop = 0

    def listen(self, number: signal.Signals, until: ExitStack) -> None:
        until.callback(signal.signal, number, signal.signal(number, self._note))

    def _note(self, number: int, _frame: FrameType | None) -> None:
        if number == signal.SIGINT == self.stop:
            raise KeyboardInterrupt  # the second Ctrl-C
        self.save = True
        if number != signal.SIGUSR1:
            self.stop = number


class Recovery:
    """Training pauses only to copy its state; rank 0 writes the copy from another thread."""

    def __init__(
        self, checkpoints: Checkpoints, ranks: Ranks, interval: float = DEFAULT_INTERVAL
    ) -> None:
        self._checkpoints = checkpoints
        self._ranks = ranks
        self._interval = interval
        self._signals = Signals()
        self._stack = ExitStack()
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: Future[str] | None = None
        self._exporting = False
        self._newest: Path | None = None
        self._last_save = time.monotonic()

    def __enter__(self) -> Self:
        def claim_folder() -> Path | None:
            stack.enter_context(self._checkpoints.claimed())
            return self._checkpoints.newest_good()

        with ExitStack() as stack:
            self._signals.listen(signal.SIGUSR1, stack)
            self._newest = self._ranks.first(claim_folder)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            # A write in flight is of a copy made while all was well, so it is worth finishing.
            self._writer.shutdown()

    @property
    def resuming(self) -> bool:
        return self._newest is not None

    @property
    def writing(self) -> bool:
        return self._pending is not None and not self._pending.done()

    def begin(self, training: Stateful) -> None:
        """Restores the newest good checkpoint, if there is one. Call it just before the loop."""
        if self._newest:
            restore(training, self._checkpoints, self._newest, self._ranks)
        # Only now: until there is progress to lose, these should simply end the process.
        self._signals.listen(signal.SIGTERM, self._stack)
        self._signals.listen(signal.SIGINT, self._stack)
        self._last_save = time.monotonic()

    def after_step(
        self, training: Stateful, *, export: Export | None = None, last: bool = False
    ) -> None:
        """Every rank calls it after every step, with an `export` at the original's intervals."""
        due = self._signals.save or time.monotonic() - self._last_save >= self._interval
        # Intervals shorter than a write would have training wait for the disk at each one.
        if export and self._ranks.rank == 0 and not (self.writing and self._exporting):
            due = True
        # A signal or the clock reaches one rank first, and all must save at the same step.
        save, stop = self._ranks.largest([int(due), self._signals.stop])
        if save or stop or last:
            self.save(training, export)
        if stop or last:
            if failure := self._ranks.first(self._finish_writing):
                raise TrainingError(failure)
            if not last:
                raise Stopped(stop)

    def save(self, training: Stateful, export: Export | None = None) -> None:
        self._signals.save = False
        state = training.state_dict()
        generators = self._ranks.gather(rng.capture(self._ranks.device))
        if self._ranks.rank == 0:
            self._finish_writing()
            copy, self._exporting = saving.snapshot(state), export is not None
            self._pending = self._writer.submit(
                self._write, training.step, copy, generators, export
            )
        self._last_save = time.monotonic()

    def _finish_writing(self) -> str:
        return self._pending.result() if self._pending else ""

    def _write(
        self, step: int, state: dict[str, Any], generators: list[Any], export: Export | None
    ) -> str:
        """Returns what went wrong. Training goes on: by the next save there may be room again."""
        try:
            # First, so that the checkpoint of a finished run proves that its output is there.
            if export:
                export(state)
            logger.info("saved %s", self._checkpoints.write(step, state, generators))
        except OSError as error:
            failure = (
                f"could not save step {step} in {self._checkpoints.folder.parent}: "
                f"{error.strerror or error}. Earlier checkpoints are whole."
            )
            logger.error("%s", failure)
            return failure
        return ""
