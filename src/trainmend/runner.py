"""Runs scripts to their end, several at a time: most of a run is spent importing torch."""

import os
import re
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from trainmend import arms, processes, progress
from trainmend.arms import Arm
from trainmend.cases import Check, Job

J = TypeVar("J", bound=Job, covariant=True)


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


@dataclass(frozen=True)
class Runner:
    logs: Path
    jobs: int

    def execute(self, runs: Sequence[Run[Job]], activity: str) -> None:
        """Fills in each run's status and output."""
        launches: dict[object, Launch] = {}
        for run in runs:
            key = (run.case, run.job.name, run.arm.name) if _forks(run.job) else run.log_name
            launches.setdefault(key, []).append(run)
        shared = [launch for launch in launches.values() if not _is_exclusive(launch[0].job)]
        waves = [shared[i : i + self.jobs] for i in range(0, len(shared), self.jobs)]
        waves += ([launch] for launch in launches.values() if _is_exclusive(launch[0].job))

        done = 0
        for wave in waves:
            names = ", ".join(dict.fromkeys(launch[0].case for launch in wave))
            done += sum(map(len, wave))
            with progress.working(f"{activity}: {names} ({done} of {len(runs)} runs)"):
                self._execute_together(sorted(wave, key=lambda launch: launch[0].job.timeout))

    def _execute_together(self, wave: list[Launch]) -> None:
        threads = _threads_each(wave)
        with ExitStack() as stack:
            children = []
            for launch in wave:
                run = launch[0]
                forked = [self.logs / each.log_name for each in launch if _forks(run.job)]
                start = run.arm.start(
                    run.job, run.device, self._log(launch), threads=threads, forked_logs=forked
                )
                children.append(stack.enter_context(start))
            began = time.monotonic()
            statuses = [
                child.wait(max(0, began + launch[0].job.timeout - time.monotonic()))
                for launch, child in zip(wave, children, strict=True)
            ]
        for launch, status in zip(wave, statuses, strict=True):
            self._collect(launch, status)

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
                run.output = log.read_text(errors="replace")
            else:
                run.output = f"{output}\nbefore this run was forked: {arms.last_line(output)}"
                log.write_text(run.output)
            # A run that its parent never finished is no clean run, whatever the parent's status.
            unfinished = None if status is None else status or 1
            run.status = int(endings[log.name]) if log.name in endings else unfinished


def _threads_each(wave: list[Launch]) -> int:
    if any(_forks(runs[0].job) for runs in wave):
        return 1  # a process that has started a thread pool cannot fork safely
    # On a busy machine, more threads than the user allows spin until a sound run times out.
    allowed = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(cores() // len(wave), int(allowed) if allowed.isdecimal() else cores()))


def _forks(job: Job) -> bool:
    return isinstance(job, Check) and job.forks


def _is_exclusive(job: Job) -> bool:
    return not isinstance(job, Check) or job.exclusive
