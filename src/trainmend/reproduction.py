"""Decides for each check whether the fault is there, and then gone."""

from dataclasses import dataclass, replace

from trainmend import processes, stats
from trainmend.arms import Arm
from trainmend.cases import RACE_ATTEMPTS, RACE_CLEAN_RUNS, RACE_FAILURES, Check
from trainmend.results import CheckRow
from trainmend.runner import Run, Runner

Trial = tuple[Check, Arm, CheckRow]


@dataclass(frozen=True)
class Reproduction:
    case: str
    runner: Runner
    clean_runs: int | None
    """Overrides the number of runs of each patched arm."""

    def rows(
        self, checks: list[tuple[Check, str | None]], original: Arm, patched: list[Arm]
    ) -> list[CheckRow]:
        """Each check comes with its device, or None if it needs a GPU that is not here."""
        faults = [
            (
                check,
                original,
                CheckRow(check.name, "", on or "cuda", "not reproduced", check.outcome),
            )
            for check, on in checks
        ]
        self._show_faults([trial for trial, (_, on) in zip(faults, checks, strict=True) if on])
        cures = [
            (check, arm, replace(row, arm=arm.name, logs=list(row.logs)))
            for check, _, row in faults
            for arm in patched
        ]
        self._show_cures([trial for trial in cures if trial[2].evidence != "not reproduced"])
        return [row for _, _, row in cures]

    def _show_faults(self, trials: list[Trial]) -> None:
        while trials:
            planned = [
                (row, self._plan(check, arm, row, row.original_runs + number))
                for check, arm, row in trials
                for number in range(1, _needed(check) - row.original_failures + 1)
            ]
            self.runner.execute([run for _, run in planned], f"{self.case}, original")
            for row, run in planned:
                _judge_original(run, row)
            trials = [trial for trial in trials if not _conclude_original(trial[0], trial[2])]

    def _show_cures(self, trials: list[Trial]) -> None:
        planned = [
            (row, self._plan(check, arm, row, number + 1))
            for check, arm, row in trials
            for number in range(self.clean_runs or (RACE_CLEAN_RUNS if check.race else 1))
        ]
        self.runner.execute([run for _, run in planned], f"{self.case}, patched")
        for row, run in planned:
            row.patched_runs += 1
            if problem := _problem_when_patched(run):
                row.patched_failures += 1
                _blame(row, run, "fail", problem)
            else:
                row.patched_line = run.find(run.job.patched_prints) or ""
        for check, _, row in trials:
            if not row.problem:
                row.verdict = "pass"
                if check.race or row.patched_runs > 1:
                    row.crash_rate_bound = stats.crash_rate_bound(row.patched_runs)

    def _plan(self, check: Check, arm: Arm, row: CheckRow, number: int) -> Run[Check]:
        row.logs.append(name := f"{self.case}/{check.name}.{arm.name}.{number}.log")
        return Run(check, row.device, arm, name)


def _needed(check: Check) -> int:
    return RACE_FAILURES if check.race else 1


def _judge_original(run: Run[Check], row: CheckRow) -> None:
    check = run.job
    row.original_runs += 1
    line = None
    if run.status and check.signal in ("", processes.describe_status(run.status)):
        line = run.find(check.signature)

    if run.status != 0 and line is None:
        expected = " and ".join(filter(None, [check.signal, *check.signature]))
        _blame(row, run, "broken", f"the original {run.ending} (expected: {expected})")
    elif wrong := run.arm.wrong_import(run.output):
        _blame(row, run, "broken", f"the reproducer {wrong}")
    elif line is not None:
        row.original_failures += 1
        row.original_line = line


def _conclude_original(check: Check, row: CheckRow) -> bool:
    """False if it is worth trying again."""
    if row.problem:
        return True
    if row.original_failures >= _needed(check):
        row.evidence = check.evidence
        return True
    if check.race and row.original_runs < RACE_ATTEMPTS:
        return False
    row.verdict, row.problem_log = "fail", row.logs[-1]
    row.problem = (
        f"the original failed in {row.original_failures} of {row.original_runs} runs, "
        f"and the claim needs {_needed(check)}"
    )
    return True


def _problem_when_patched(run: Run[Check]) -> str:
    check, arm = run.job, run.arm
    if (line := run.find(check.signature)) is not None:
        return f"the {arm.name} arm shows the fault too: {line}"
    if run.status != 0:
        return f"the {arm.name} arm {run.ending}"
    if wrong := arm.wrong_import(run.output):
        return f"the reproducer {wrong}"
    if run.find(check.patched_prints) is None:
        return f"the {arm.name} arm did not print: {' and '.join(check.patched_prints)}"
    return ""


def _blame(row: CheckRow, run: Run[Check], verdict: str, problem: str) -> None:
    if not row.problem:
        row.verdict, row.problem, row.problem_log = verdict, problem, run.log_name
