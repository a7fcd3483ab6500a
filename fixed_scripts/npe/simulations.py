"""Batches that depend on the seed and the step alone, so resume is exact with any workers."""

import gc
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from fixed_scripts.common import rng
from fixed_scripts.npe.task import Task

SIMULATIONS_PER_EPOCH = 100

Batch = tuple[Tensor, Tensor]
Parameters = list["np.typing.NDArray[Any]"]

_FOR_THE_PARENT = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}


@dataclass(frozen=True)
class Simulations(Dataset[Parameters]):
    task: Task
    device: torch.device
    seed: int
    size: int
    """Of one call to the simulator, which feeds several steps."""
    batch_size: int

    @property
    def steps_per_epoch(self) -> int:
        return SIMULATIONS_PER_EPOCH * self.size // self.batch_size

    def __getitem__(self, index: int) -> Parameters:
        """As arrays: tensors would travel through /dev/shm, which containers keep small."""
        with _seeded(
            self.seed + 2 * index, torch.device("cpu") if get_worker_info() else self.device
        ):
            return [tensor.numpy(force=True) for tensor in self.task.draw(self.size)]

    def simulate(self, index: int, drawn: Parameters) -> Batch:
        parameters = [torch.from_numpy(array) for array in drawn]
        if self.device.type == "cuda":
            parameters = [p.pin_memory().to(self.device, non_blocking=True) for p in parameters]
        theta = parameters[0].clone()  # a simulator may work in place
        with _seeded(self.seed + 2 * index + 1, self.device), torch.no_grad():
            return theta, self.task.simulate(*parameters).to(self.device)

    def between(
        self, start: int, stop: int, workers: int, make_room: Callable[[], bool] = lambda: False
    ) -> Generator[Batch, None, None]:
        """`make_room` is called when the GPU is full, and says whether to try again."""
        first, done = divmod(start, self.size // self.batch_size)
        indices = range(first, stop * self.batch_size // self.size)
        parent = os.getpid()
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=indices,
            num_workers=workers,
            collate_fn=lambda drawn: drawn,
            worker_init_fn=lambda _: _start_worker(parent),
            multiprocessing_context="fork" if workers else None,
            generator=torch.Generator(),  # or starting it would advance the global one
        )
        for index, drawn in zip(indices, loader, strict=True):
            simulated = self._simulate_with_room(index, drawn, make_room)
            theta, x = (whole.split(self.batch_size)[done:] for whole in simulated)
            yield from zip(theta, x, strict=True)
            done = 0

    def _simulate_with_room(
        self, index: int, drawn: Parameters, make_room: Callable[[], bool]
    ) -> Batch:
        try:
            return self.simulate(index, drawn)
        except torch.cuda.OutOfMemoryError:
            if not make_room():
                raise
        return self.simulate(index, drawn)  # only here has the traceback let go of its tensors


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Leaves the generators as it found them, for the network's own use."""
    before = rng.capture(device)
    rng.seed(seed)
    try:
        yield
    finally:
        rng.restore(before, device)


def _start_worker(parent: int) -> None:
    """Slurm signals every process of a job, and a worker's death would keep ours from saving."""

    def end_with_parent() -> None:
        while os.getppid() == parent:
            received = signal.sigtimedwait(_FOR_THE_PARENT, 0.2)
            if received and (received.si_signo, received.si_pid) == (signal.SIGTERM, parent):
                break
        os._exit(0)

    gc.freeze()  # the parent's garbage may hold CUDA memory, which a fork cannot free
    signal.pthread_sigmask(signal.SIG_BLOCK, _FOR_THE_PARENT)
    threading.Thread(target=end_with_parent, daemon=True).start()
