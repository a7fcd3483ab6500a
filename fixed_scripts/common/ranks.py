"""This process's place in a job that torchrun started, or in a job of one."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from fixed_scripts.common.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    host_group: Any = None
    """For decisions and small objects, which then need no sync with the GPU."""

    @classmethod
    def join(cls) -> Self:
        size, local_rank = (
            int(os.environ.get("WORLD_SIZE", 1)),
            int(os.environ.get("LOCAL_RANK", 0)),
        )
        device = torch.device("cpu")
        if torch.cuda.is_available():
            if local_rank >= (gpus := torch.cuda.device_count()):
                raise InputError(f"local rank {local_rank} has no GPU: this machine shows {gpus}")
            torch.cuda.set_device(device := torch.device("cuda", local_rank))
        if size == 1:
            return cls(device)

        store, rank, size = next(rendezvous("env://"))
        # torchrun keeps its store across restarts, with the addresses of the dead ranks in it.
        attempt = f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        backend = "nccl" if device.type == "cuda" else "gloo"
        store = torch._C._distributed_c10d.PrefixStore(attempt, store)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        return cls(device, rank, size, dist.new_group(backend="gloo"))

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def largest(self, values: list[int]) -> list[int]:
        if self.size == 1:
            return values
        tensor = torch.tensor(values, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.host_group)
        return tensor.tolist()

    def copy_from_first(self, weights: Iterable[torch.Tensor]) -> None:
        """One seed can give other last bits on another kind of processor."""
        if self.size > 1:
            for weight in weights:
                dist.broadcast(weight.detach(), src=0)

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If one finds bad input, all raise its error."""
        outcome: T | InputError
        try:
            outcome = work()
        except InputError as error:
            outcome = error
        results = []
        for result in self.gather(outcome):
            if isinstance(result, InputError):
                raise result
            results.append(result)
        return results

    def first(self, work: Callable[[], T]) -> T | None:
        """Runs on rank 0 alone, and gives every rank its result."""
        return self.each(lambda: work() if self.rank == 0 else None)[0]
