"""Runs scripts to their end, several at a time: most of a run is spent importing torch."""

import math
import os
import re
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from trainmend.base import processes, progress
from trainmend.project.cases import Check, Figure, Job, Parity
from trainmend.proof import arms
from trainmend.proof.arms import Arm
from trainmend.proof.resuming import Steps

J = TypeVar("J", bound=Job, covariant=True)
_POLL_SECONDS = 0.02
_FEWEST_FORKS = 5


@dataclass
class Run(Generic[J]):
    job: J
    device: str
    arm: Arm
    log_name: str
    status: int | None = None
    """Still None after the run if it hung."""
    output: str = ""

    @property
    def case(self) -> str:
        return self.log_name.partition("/")[0]

    def find(self, patterns: tuple[str, ...]) -> str | None:
        """The lines that match the first pattern, provided that all the patterns match."""
        matches = [re.search(pattern, self.output, re.MULTILINE) for pattern in patterns]
        spans = [match.span() for match in matches if match]
        if len(spans) < len(patterns):
            return None
        if not spans:
            return ""
        start, end = spans[0]
        before, after = (
            self.output[:start].rpartition("\n")[2],
            self.output[end:].partition("\n")[0],
        )
        lines = " | ".join(f"{before}{self.output[start:end]}{after}".strip().splitlines())
        # Results are shared, and the folders of this machine say nothing to their readers.
        return re.sub(r"(?<![\w.])/(?:[\w.+-]+/)+", "", lines)[:400]

    @property
    def ending(self) -> str:
        if self.status is None:
            return f"hung, and was stopped after {self.job.timeout} s"
        return f"ended with {processes.describe_status(self.status)}: {arms.last_line(self.output)}"


Launch = list[Run[Job]]
"""The runs that one process makes: a single one, unless its check forks."""


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def most_processes() -> int:
    """Each holds torch in host memory."""
    return min(cores(), 16)


class _Running(NamedTuple):
    launch: Launch
    child: processes.Child
    deadline: float
    clean_up: ExitStack

    @property
    def is_over(self) -> bool:
        return self.child.wait(0) is not None or time.monotonic() > self.deadline


@dataclass(frozen=True)
class Runner:
    logs: Path
    jobs: int
    steps: Steps = field(default_factory=Steps)

    def execute(self, runs: Sequence[Run[Job]], activity: str) -> None:
        """Fills in each run's status and output."""
        launches: dict[object, Launch] = {}
        for run in runs:
            if not self._recall(run):
                key = (run.case, run.job.name, run.arm.name) if _forks(run.job) else run.log_name
                launches.setdefault(key, []).append(run)
        parts = [part for launch in launches.values() for part in self._shared_out(launch)]
        # The longest time-outs are those of the jobs that compile, which would else end last.
        ordered = sorted(parts, key=lambda launch: -launch[0].job.timeout)
        self._execute([e for e in ordered if not _is_exclusive(e[0].job)], self.jobs, activity)
        self._execute([e for e in ordered if _is_exclusive(e[0].job)], 1, activity)

    def _shared_out(self, launch: Launch) -> list[Launch]:
        """Forked runs follow one another, so on many cores a long series is split."""
        size = max(_FEWEST_FORKS, math.ceil(len(launch) / max(1, self.jobs // 4)))
        return [launch[first : first + size] for first in range(0, len(launch), size)]

    def _recall(self, run: Run[Job]) -> bool:
        log = self.logs / run.log_name
        needed = [log, arms.values_file(log)] if isinstance(run.job, Parity) else [log]
        if run.log_name not in self.steps.finished or not all(map(Path.exists, needed)):
            return False
        run.status, run.output = self.steps.finished[run.log_name], self._output(run)
        return True

    def _execute(self, waiting: list[Launch], at_once: int, activity: str) -> None:
        """Each launch starts as soon as another ends."""
        total, sharing = len(waiting), min(at_once, len(waiting))
        running: list[_Running] = []
        with ExitStack() as stack:
            while waiting or running:
                while waiting and len(running) < at_once:
                    running.append(self._start(waiting.pop(0), sharing, stack))
                names = ", ".join(dict.fromkeys(each.launch[0].case for each in running))
                with progress.working(f"{activity}: {names} ({total - len(waiting)} of {total})"):
                    while not (over := [each for each in running if each.is_over]):
                        time.sleep(_POLL_SECONDS)
                for each in over:
                    status = each.child.wait(0)
                    each.clean_up.close()
                    running.remove(each)
                    self._collect(each.launch, status)
                    for run in filter(_ended_by_itself, each.launch):
                        self.steps.keep(run.log_name, run.status)

    def _start(self, launch: Launch, sharing: int, stack: ExitStack) -> _Running:
        run, own = launch[0], stack.enter_context(ExitStack())
        forked = [self.logs / each.log_name for each in launch if _forks(run.job)]
        start = run.arm.start(
            run.job,
            run.device,
            self._log(launch),
            threads=_threads(run.job, sharing),
            forked_logs=forked,
        )
        return _Running(launch, own.enter_context(start), time.monotonic() + run.job.timeout, own)

    def _output(self, run: Run[Job]) -> str:
        log = self.logs / run.log_name
        return log.read_text(errors="replace") if _forks(run.job) else arms.read_output(log)

    def _log(self, launch: Launch) -> Path:
        log = self.logs / launch[0].log_name
        return log.with_suffix(".parent.log") if _forks(launch[0].job) else log

    def _collect(self, launch: Launch, status: int | None) -> None:
        output = arms.read_output(self._log(launch))
        if not _forks(launch[0].job):
            launch[0].status, launch[0].output = status, output
            return
        endings = dict(re.findall(r"^forked run (\S+) ended with (-?\d+)$", output, re.MULTILINE))
        for run in launch:
            log = self.logs / run.log_name
            if log.exists():
                run.output = self._output(run)
            else:
                run.output = f"{output}\nbefore this run was forked: {arms.last_line(output)}"
                log.write_text(run.output)
            # A run that its parent never finished is no clean run, whatever the parent's status.
            unfinished = None if status is None else status or 1
            run.status = int(endings[log.name]) if log.name in endings else unfinished


def _ended_by_itself(run: Run[Job]) -> bool:
    """Any other ending may be the scheduler's doing, as it stopped the whole allocation."""
    if run.status and isinstance(run.job, Check):
        return run.find(run.job.signature) is not None
    return run.status == 0


def _threads(job: Job, sharing: int) -> int:
    # A process that has started a thread pool cannot fork safely. And the number of threads
    # changes the order of a sum, so it must not differ between the arms that parity compares.
    if _forks(job) or isinstance(job, Parity):
        return 1
    # On a busy machine, more threads than the user allows spin until a sound run times out.
    allowed = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(cores() // sharing, int(allowed) if allowed.isdecimal() else cores()))


def _forks(job: Job) -> bool:
    return isinstance(job, Check) and job.forks


def _is_exclusive(job: Job) -> bool:
    return job.exclusive if isinstance(job, Check) else isinstance(job, Figure)
