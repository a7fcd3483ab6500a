"""Runs a check in every arm and decides whether the fault is there, and then gone."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from trainmend import arms, processes, progress, stats
from trainmend.arms import Arm
from trainmend.cases import RACE_CLEAN_RUNS, RACE_FAILURES, Check
from trainmend.results import CheckRow


@dataclass(frozen=True)
class Run:
    status: int | None
    """None if it hung."""
    output: str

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

    def ending(self, check: Check) -> str:
        if self.status is None:
            return f"hung, and was stopped after {check.timeout} s"
        return f"ended with {processes.describe_status(self.status)}: {arms.last_line(self.output)}"


@dataclass(frozen=True)
class Reproduction:
    case: str
    check: Check
    device: str
    logs: Path
    clean_runs: int | None
    """Overrides the number of runs of each patched arm."""

    def rows(self, original: Arm, patched: list[Arm]) -> list[CheckRow]:
        shown = self._show_fault(original)
        rows = []
        for arm in patched:
            row = replace(shown, arm=arm.name, logs=list(shown.logs))
            if not row.problem:
                self._show_cure(arm, row)
            rows.append(row)
        return rows

    def _show_fault(self, arm: Arm) -> CheckRow:
        check = self.check
        row = CheckRow(check.name, arm.name, self.device, "not reproduced", check.outcome)
        needed, attempts = (RACE_FAILURES, 20 * RACE_FAILURES) if check.race else (1, 1)
        while row.original_failures < needed and row.original_runs < attempts:
            row.original_runs += 1
            run = self._run(arm, row, row.original_runs)
            line = self._signature(run)
            if run.status != 0 and line is None:
                expected = " and ".join(filter(None, [check.signal, *check.signature]))
                row.problem = f"the original {run.ending(check)} (expected: {expected})"
            elif wrong := arm.wrong_import(run.output):
                row.problem = f"the reproducer {wrong}"
            if row.problem:
                row.verdict = "broken"
                return row
            if line is not None:
                row.original_failures += 1
                row.original_line = line

        if row.original_failures < needed:
            row.verdict = "fail"
            row.problem = (
                f"the original failed in {row.original_failures} of {row.original_runs} runs, "
                f"and the claim needs {needed}"
            )
        else:
            row.evidence = check.evidence
        return row

    def _show_cure(self, arm: Arm, row: CheckRow) -> None:
        check = self.check
        for number in range(1, (self.clean_runs or (RACE_CLEAN_RUNS if check.race else 1)) + 1):
            row.patched_runs = number
            run = self._run(arm, row, number)
            if (line := run.find(check.signature)) is not None:
                row.problem = f"the {arm.name} arm shows the fault too: {line}"
            elif run.status != 0:
                row.problem = f"the {arm.name} arm {run.ending(check)}"
            elif wrong := arm.wrong_import(run.output):
                row.problem = f"the reproducer {wrong}"
            elif (line := run.find(check.patched_prints)) is None:
                expected = " and ".join(check.patched_prints)
                row.problem = f"the {arm.name} arm did not print: {expected}"
            else:
                row.patched_line = line
                continue
            row.patched_failures, row.verdict = 1, "fail"
            return
        row.verdict = "pass"
        if check.race or row.patched_runs > 1:
            row.crash_rate_bound = stats.crash_rate_bound(row.patched_runs)

    def _signature(self, run: Run) -> str | None:
        """The line that shows the fault, if the run failed in the expected way."""
        if not run.status:
            return None
        if self.check.signal and processes.describe_status(run.status) != self.check.signal:
            return None
        return run.find(self.check.signature)

    def _run(self, arm: Arm, row: CheckRow, number: int) -> Run:
        name = f"{self.case}/{self.check.name}.{arm.name}.{number}.log"
        row.logs.append(name)
        log = self.logs / name
        with (
            progress.working(f"{self.case} {self.check.name}: {arm.name}, run {number}"),
            arm.start(self.check, self.device, log) as child,
        ):
            status = child.wait(self.check.timeout)
        return Run(status, arms.read_output(log))
