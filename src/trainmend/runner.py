"""Runs reproducers, several at a time: most of a run is spent importing torch."""

import os
import re
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from trainmend import arms, processes, progress
from trainmend.arms import Arm
from trainmend.cases import Check


@dataclass
class Run:
    check: Check
    device: str
    arm: Arm
    log_name: str
    status: int | None = None
    """Still None after the run if it hung."""
    output: str = ""

    def find(self, patterns: tuple[str, ...]) -> str | None:
        """The line that matches the first pattern, provided that all of them match."""
        matches = [re.search(pattern, self.output, re.MULTILINE) for pattern in patterns]
        starts = [match.start() for match in matches if match]
        if len(starts) < len(patterns):
            return None
        if not starts:
            return ""
        line_start = self.output.rfind("\n", 0, starts[0]) + 1
        line = self.output[line_start:].partition("\n")[0]
        # Results are shared, and the folders of this machine say nothing to their readers.
        return re.sub(r"(?<![\w.])/(?:[\w.+-]+/)+", "", line).strip()[:400]

    @property
    def ending(self) -> str:
        if self.status is None:
            return f"hung, and was stopped after {self.check.timeout} s"
        return f"ended with {processes.describe_status(self.status)}: {arms.last_line(self.output)}"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Runner:
    logs: Path
    jobs: int

    def execute(self, runs: Sequence[Run], activity: str) -> None:
        """Fills in each run's status and output."""
        shared = [run for run in runs if not run.check.exclusive]
        groups = [shared[i : i + self.jobs] for i in range(0, len(shared), self.jobs)]
        groups += ([run] for run in runs if run.check.exclusive)
        done = 0
        for group in groups:
            names = ", ".join(dict.fromkeys(run.check.name for run in group))
            done += len(group)
            with progress.working(f"{activity}: {names} ({done} of {len(runs)} runs)"):
                self._execute_together(group)

    def _execute_together(self, runs: list[Run]) -> None:
        threads = max(1, cores() // len(runs))
        with ExitStack() as stack:
            children = [
                stack.enter_context(
                    run.arm.start(run.check, run.device, self.logs / run.log_name, threads=threads)
                )
                for run in runs
            ]
            began = time.monotonic()
            by_deadline = sorted(zip(runs, children, strict=True), key=lambda p: p[0].check.timeout)
            for run, child in by_deadline:
                run.status = child.wait(max(0, began + run.check.timeout - time.monotonic()))
        for run in runs:
            run.output = arms.read_output(self.logs / run.log_name)
