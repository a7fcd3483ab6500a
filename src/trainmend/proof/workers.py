"""A benchmark's processes. They import ahead of their turn, but never while another is timed."""

import json
import math
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from trainmend.base.processes import Child
from trainmend.project.cases import Benchmark
from trainmend.proof import arms
from trainmend.proof.arms import Arm


class BrokenBenchmarkError(Exception):
    """An arm died, hung, or did not do the work that it was timed for."""


class Worker:
    def __init__(self, arm: Arm, channel: socket.socket, child: Child, log: Path) -> None:
        self.arm = arm
        self.ready: dict[str, Any] = {}
        self.items = 0
        self.seconds = 0.0
        self.peak_bytes = 0
        self._import_problem: str | None = None
        self._channel = channel
        self._child = child
        self._log = log

    @property
    def figures(self) -> dict[str, Any]:
        return {
            "unit": self.ready["unit"],
            "workload": self.ready["workload"],
            # Over all blocks: a median would hide a cost that comes now and then.
            "throughput": self.items / self.seconds,
            "peak_bytes": self.peak_bytes,
        }

    def await_imports(self) -> str:
        """What went wrong, if anything did. It can be asked again."""
        if self._import_problem is None:
            try:
                self._receive()
                wrong = self.arm.wrong_import(arms.read_output(self._log))
                self._import_problem = wrong and f"the benchmark {wrong}"
            except BrokenBenchmarkError as error:
                self._import_problem = str(error)
        return self._import_problem

    def begin_warm_up(self) -> None:
        with suppress(ConnectionError):  # the reply that is missing will say so
            self._channel.sendall(b"warm up\n")

    def await_warm_up(self) -> None:
        self.ready = self._receive()

    def run_block(self) -> None:
        block = self._receive(after=b"run\n")
        if not math.isfinite(block["loss"]):
            raise BrokenBenchmarkError(f"the {self.arm.name} arm's loss is {block['loss']}")
        if not 0 < block["planned_steps"] == block["steps"]:
            raise BrokenBenchmarkError(
                f"the {self.arm.name} arm took {block['steps']} of {block['planned_steps']} steps"
            )
        self.items += block["items"]
        self.seconds += block["seconds"]
        self.peak_bytes = block["peak_bytes"]

    def dismiss(self) -> None:
        self._channel.close()

    def await_exit(self, timeout: float) -> None:
        self._child.wait(timeout)

    def _receive(self, after: bytes = b"") -> dict[str, Any]:
        try:
            self._channel.sendall(after)
            with self._channel.makefile("rb") as replies:
                line = replies.readline()
        except TimeoutError:
            raise BrokenBenchmarkError(
                f"the {self.arm.name} arm hung, and was stopped after "
                f"{self._channel.gettimeout():g} s"
            ) from None
        except ConnectionError:
            line = b""
        if not line:
            ending = arms.last_line(arms.read_output(self._log))
            raise BrokenBenchmarkError(f"the {self.arm.name} arm ended early: {ending}")
        return dict(json.loads(line))


@contextmanager
def started(arm: Arm, benchmark: Benchmark, device: str, log: Path) -> Iterator[Worker]:
    ours, theirs = socket.socketpair()
    ours.settimeout(benchmark.timeout)
    with ours, theirs, arm.start(benchmark, device, log, channel=theirs.fileno()) as child:
        theirs.close()
        yield Worker(arm, ours, child, log)


class Pair(NamedTuple):
    number: int
    workers: list[Worker]
    processes: ExitStack

    def await_imports(self) -> str:
        """What went wrong, if anything did. The pair is then stopped, since it may be spinning."""
        problem = next(filter(None, (worker.await_imports() for worker in self.workers)), "")
        if problem:
            self.processes.close()
        return problem


class Planned(NamedTuple):
    size: int
    """In processes."""
    start: Callable[[], Pair]


class Lineup:
    """The pairs of a whole run, by name and in order. The next ones import while others warm up."""

    def __init__(self, processes: int) -> None:
        self.processes = processes
        self.planned: dict[str, Planned] = {}
        self._ahead: dict[str, Pair] = {}

    def take(self, name: str) -> Pair:
        """The caller stops its processes."""
        return self._ahead.pop(name, None) or self.planned.pop(name).start()

    def start_ahead(self) -> None:
        """All at once, and only when none is left: many imports take hardly longer than one."""
        free = 0 if self._ahead else self.processes
        for name, planned in list(self.planned.items()):
            if (free := free - planned.size) < 0:
                return
            self._ahead[name] = self.planned.pop(name).start()

    def settle(self) -> None:
        """Afterwards, none of them runs."""
        for pair in self._ahead.values():
            pair.await_imports()

    def drop(self, names: Iterable[str]) -> None:
        with ExitStack() as stack:
            for name in names:
                self.planned.pop(name, None)
                if pair := self._ahead.pop(name, None):
                    stack.push(pair.processes)

    def close(self) -> None:
        self.drop(list(self._ahead))
