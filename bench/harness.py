"""What a case's scripts call from inside an arm. The tool's side is `trainmend.arms`."""

import contextlib
import faulthandler
import fcntl
import gc
import importlib
import json
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import SupportsFloat, TextIO

import torch

ROOM_FOR_TWO = 136 * 2**30


@dataclass(frozen=True)
class Arm:
    name: str
    device: torch.device
    assets: dict[str, Path]
    channel: TextIO | None
    forked_logs: list[Path]
    imports: str

    @property
    def patched(self) -> bool:
        return self.name.startswith("patched")


def start() -> Arm:
    """Checks that each package under test comes from this arm's tree, and says so in the log."""
    if "TRAINMEND_ARM" not in os.environ:
        raise SystemExit(
            "run this through `trainmend verify`, or by the first line of an arm's log"
        )
    # A hung arm is stopped with SIGTERM; its log then shows where it was.
    faulthandler.register(signal.SIGTERM, chain=True)
    contract = json.loads(os.environ["TRAINMEND_ARM"])
    imports = ""
    for name, tree in contract["overlay"].items():
        origin = Path(importlib.import_module(name).__file__ or "")
        if not origin.is_relative_to(tree):
            raise SystemExit(f"{name} came from {origin}, not from this arm's {tree}")
        imports += f"imported {name} from {origin}\n"
    print(imports, end="")
    return Arm(
        name=contract["arm"],
        device=torch.device(contract["device"]),
        assets={name: Path(tree) for name, tree in contract["assets"].items()},
        channel=None if contract["channel"] is None else _await_turn(contract["channel"]),
        forked_logs=[Path(log) for log in contract["forked_logs"]],
        imports=imports,
    )


def _await_turn(descriptor: int) -> TextIO:
    """Several pairs import side by side. Each takes its memory only when its turn comes."""
    channel = socket.socket(fileno=descriptor).makefile("rw")
    print("{}", file=channel, flush=True)
    if not channel.readline():
        raise SystemExit(0)
    return channel


def fork_runs(arm: Arm) -> None:
    """Returns once for each run of a `forks` check, in a new process that skips the imports."""
    gc.freeze()  # or each run would copy and walk every imported object as it exits
    for log in arm.forked_logs:
        if (child := os.fork()) == 0:
            with log.open("w") as file:
                for stream in (sys.stdout, sys.stderr):
                    os.dup2(file.fileno(), stream.fileno())
            print(arm.imports, end="")
            return
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(f"forked run {log.name} ended with {status}")
    raise SystemExit(0 if arm.forked_logs else "the check must set `forks = true`")


def report_figure(value: float, detail: str) -> None:
    print("figure", json.dumps({"value": value, "detail": detail}))


def optimizer_steps(optimizer: torch.optim.Optimizer) -> int:
    """The steps that an Adam-like optimizer has really applied: skipped ones do not count."""
    return int(next(iter(optimizer.state.values()), {"step": 0})["step"])


def _gpu_bytes() -> int:
    return int(torch.cuda.get_device_properties(0).total_memory)


def _copies_that_fit() -> int:
    """Of this process, in the GPU memory that is still free."""
    # A context, its libraries and their workspaces are outside torch's count.
    return int(torch.cuda.mem_get_info()[0] // (1.2 * torch.cuda.max_memory_reserved() + 2**31))


class Clock:
    """Times a training loop in blocks, and holds it between them while the other arms run."""

    def __init__(
        self,
        arm: Arm,
        *,
        workload: str,
        unit: str,
        items_per_step: int,
        steps_per_block: int,
        warm_up_steps: int,
        steps_taken: Callable[[], int],
        needs_whole_gpu: bool = False,
    ) -> None:
        if arm.channel is None:
            raise SystemExit("a benchmark takes its turns from `trainmend bench`")
        self._channel = arm.channel
        self._on_gpu = arm.device.type == "cuda"
        self._ready: dict[str, object] = {"workload": workload, "unit": unit}
        self._items = items_per_step * steps_per_block
        self._steps_per_block = steps_per_block
        self._steps_taken = steps_taken
        self._remaining = warm_up_steps
        self._began: tuple[float, int] | None = None
        self._rewarming = False
        self._turn = contextlib.ExitStack()
        # Where two such arms do not fit, each gives its memory back while it waits.
        self._gives_back = needs_whole_gpu and self._on_gpu and _gpu_bytes() < ROOM_FOR_TWO
        if self._gives_back:
            fcntl.flock(self._turn.enter_context(Path(__file__).open()), fcntl.LOCK_EX)  # noqa: SIM115
        if not self._on_gpu:
            torch.set_num_threads(1)  # the spinning threads of a waiting arm would slow the others

    def tick(self, loss: SupportsFloat) -> bool:
        """Call after each step. False means that the measurement is over."""
        self._remaining -= 1
        if self._remaining > 0:
            return True
        if self._on_gpu:
            torch.cuda.synchronize()
        now = time.perf_counter()
        if self._rewarming:
            self._begin_block()
            return True

        if self._began is None:
            self._pin_to_shared_cores()
            report: object = self._ready | {"copies": _copies_that_fit() if self._on_gpu else 0}
        else:
            report = {
                "seconds": now - self._began[0],
                "steps": self._steps_taken() - self._began[1],
                "planned_steps": self._steps_per_block,
                "items": self._items,
                "loss": float(loss),
                "peak_bytes": torch.cuda.max_memory_allocated() if self._on_gpu else 0,
            }
        print(line := json.dumps(report))
        if self._gives_back:
            torch.cuda.empty_cache()
            self._turn.close()
        print(line, file=self._channel, flush=True)
        if not self._channel.readline():
            gc.freeze()  # the next pair waits for this exit, which would walk every object
            return False
        if self._gives_back:
            self._rewarming = True  # one step, untimed, takes the memory again
        else:
            self._begin_block()
        return True

    def _begin_block(self) -> None:
        self._rewarming, self._remaining = False, self._steps_per_block
        steps = self._steps_taken()
        self._began = time.perf_counter(), steps

    def _pin_to_shared_cores(self) -> None:
        """The arms take turns, so all can have the same cores, whose speeds differ."""
        if hasattr(os, "sched_setaffinity"):
            cores = sorted(os.sched_getaffinity(0))[-4 if self._on_gpu else -1 :]
            for thread in Path("/proc/self/task").iterdir():
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread.name), cores)
