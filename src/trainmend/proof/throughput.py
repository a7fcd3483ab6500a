"""Measures the patched arms against the original, and the original against itself.

A pair is a fresh process for each arm. They warm up, then take turns to run short blocks in
mirrored (ABBA) order, so that drift falls on all alike. Each pair gives one figure an arm: blocks
of one process share its luck in memory layout, so they are not independent samples.

Starting takes longer than the measurement, so pairs warm up side by side, as far as the cores and
the GPU's memory allow, while the next ones import.
"""

import functools
import math
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from trainmend.base import progress
from trainmend.project import stats
from trainmend.project.cases import Benchmark
from trainmend.proof import workers
from trainmend.proof.arms import Arm
from trainmend.proof.results import BenchmarkRow
from trainmend.proof.resuming import Steps
from trainmend.proof.workers import BrokenBenchmarkError, Lineup, Pair, Planned, Worker

T = TypeVar("T")


def mirrored_order(items: Sequence[T], turn: int) -> list[T]:
    """ABBA for any two items. Each turn rotates them, so that none keeps the middle."""
    shift = turn % len(items)
    order = [*items[shift:], *items[:shift]]
    return order + order[::-1]


def judge(row: BenchmarkRow) -> None:
    original, control = row.throughput["original"], row.throughput["control"]
    # Both ran the original, and their mean has half the variance of either.
    baseline = [math.sqrt(one * other) for one, other in zip(original, control, strict=True)]
    row.ratio = stats.paired_ratio(baseline, row.throughput["patched"])
    row.control = stats.paired_ratio(original, control)
    floor = min(row.target, row.floor)
    row.verdict = row.ratio.verdict(floor)
    if row.target > floor:
        row.goal = "met" if row.ratio.lower > row.target else "missed"
    if row.verdict == "fail":
        row.problem = f"it is {row.ratio.mean:.3f}× as fast as the original, and must be {floor:g}×"
        noise = row.control.upper / row.control.mean - 1
        if floor / row.ratio.mean - 1 < noise:
            row.problem += (
                f". This machine's noise (±{noise:.1%}) is larger than that gap: "
                f"repeat it with `--pairs {4 * len(original)}`"
            )


@dataclass
class Measurement:
    """It lines its pairs up when it is made, so measurements are filled in that order."""

    case: str
    benchmark: Benchmark
    device: str
    original: Arm
    patched: list[Arm]
    logs: Path
    steps: Steps
    lineup: Lineup
    _due: list[int] = field(default_factory=list)
    _log_names: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._arms = [self.original, *self.patched, replace(self.original, name="control")]
        for number in range(1, self.benchmark.pairs + 1):
            if self._step(number) not in self.steps.finished:
                self._due.append(number)
                start = functools.partial(self._start, number)
                self.lineup.planned[self._step(number)] = Planned(len(self._arms), start)

    def fill(self, rows: list[BenchmarkRow]) -> None:
        """Measures and judges `rows`, one for each patched arm."""
        for row in rows:
            row.logs = self._log_names
        for number in range(1, self.benchmark.pairs + 1):
            if measured := self.steps.finished.get(self._step(number)):
                self._log_names += (self._log_name(arm, number) for arm in self._arms)
                _add_pair(rows, measured)
        try:
            with closing(self._pairs()) as pairs:
                for pair in pairs:
                    measured = {worker.arm.name: worker.figures for worker in pair.workers}
                    self.steps.keep(self._step(pair.number), measured)
                    _add_pair(rows, measured)
        except BrokenBenchmarkError as error:
            self.lineup.drop(map(self._step, self._due))
            self.lineup.settle()  # a figure may be next
            for row in rows:
                row.verdict, row.problem = "broken", str(error)
        else:
            for row in rows:
                judge(row)

    def _step(self, pair: int) -> str:
        return f"{self.case}/{self.benchmark.name}.{pair}"

    def _log_name(self, arm: Arm, pair: int) -> str:
        return f"{self.case}/{self.benchmark.name}.{arm.name}.{pair}.log"

    def _start(self, number: int) -> Pair:
        with ExitStack() as stack:
            started = [
                stack.enter_context(
                    workers.started(
                        arm, self.benchmark, self.device, self.logs / self._log_name(arm, number)
                    )
                )
                for arm in mirrored_order(self._arms, number)[: len(self._arms)]
            ]
            return Pair(number, started, stack.pop_all())

    def _pairs(self) -> Generator[Pair, None, None]:
        room = 0
        while self._due:
            with ExitStack() as stack:
                group = self._warm_up(room or 1, stack)
                if not room:  # the first pair has shown what it needs
                    copies = min(worker.ready.get("copies", 0) for worker in group[0].workers)
                    beside = min(copies, self.lineup.processes - len(self._arms))
                    room = 1 + max(0, beside) // len(self._arms)
                    group += self._warm_up(room - 1, stack)
                self.lineup.settle()
                yield from self._time(group)

    def _warm_up(self, count: int, stack: ExitStack) -> list[Pair]:
        group = []
        for number in self._due[:count]:
            group.append(self.lineup.take(self._step(number)))
            stack.push(group[-1].processes)
            self._log_names += (self._log_name(arm, number) for arm in self._arms)
        del self._due[:count]
        if group:
            self.lineup.start_ahead()
            with self._working(f"warming up pair {group[0].number}"):
                if problem := next(filter(None, (pair.await_imports() for pair in group)), ""):
                    raise BrokenBenchmarkError(problem)
                for worker in _workers_of(group):
                    worker.begin_warm_up()
                for worker in _workers_of(group):
                    worker.await_warm_up()
        return group

    def _time(self, group: list[Pair]) -> Iterator[Pair]:
        """They end together, so nothing else runs while one is timed."""
        for pair in group:
            with self._working(f"pair {pair.number}"):
                deadline = time.monotonic() + self.benchmark.seconds
                while time.monotonic() < deadline:
                    for turn in range(len(pair.workers)):
                        for worker in mirrored_order(pair.workers, turn):
                            worker.run_block()
            yield pair
        for worker in _workers_of(group):
            worker.dismiss()
        for worker in _workers_of(group):
            worker.await_exit(self.benchmark.timeout)

    def _working(self, what: str) -> AbstractContextManager[None]:
        name, pairs = self.benchmark.name, self.benchmark.pairs
        return progress.working(f"{self.case} {name}: {what} of {pairs}")


def _workers_of(pairs: list[Pair]) -> list[Worker]:
    return [worker for pair in pairs for worker in pair.workers]


def _add_pair(rows: list[BenchmarkRow], by_arm: dict[str, dict[str, Any]]) -> None:
    for row in rows:
        row.unit, row.workload = by_arm[row.arm]["unit"], by_arm[row.arm]["workload"]
        for role, arm in {"original": "original", "patched": row.arm, "control": "control"}.items():
            row.throughput.setdefault(role, []).append(by_arm[arm]["throughput"])
            row.peak_bytes[role] = by_arm[arm]["peak_bytes"]
