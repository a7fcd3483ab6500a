"""Carries cases from their arms to their results."""

import datetime
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from trainmend import progress
from trainmend.arms import Arm
from trainmend.cases import Case, Job
from trainmend.reproduction import Reproduction
from trainmend.results import BenchmarkRow, CaseResult, Machine, Row
from trainmend.runner import Runner
from trainmend.throughput import Measurement

R = TypeVar("R", bound=Row)


@dataclass(frozen=True)
class Proof:
    machine: Machine
    logs: Path
    jobs: int
    run_checks: bool = True
    run_benchmarks: bool = True
    clean_runs: int | None = None
    pairs: int | None = None
    seconds: int | None = None

    def prove(self, case: Case, original: Arm, patched: list[Arm]) -> CaseResult:
        placed = [(check, self._device(check)) for check in case.checks if self.run_checks]
        reproduction = Reproduction(case.name, Runner(self.logs, self.jobs), self.clean_runs)
        checks = _announced(case, reproduction.rows(placed, original, patched))

        # A benchmark has no fault of its own: it bears the labels of the fix that it prices.
        shown = any(row.evidence != "not reproduced" for row in checks)
        evidence, outcome = case.evidence if shown else "not reproduced", case.outcome
        benchmarks: list[BenchmarkRow] = []
        for benchmark in case.benchmarks if self.run_benchmarks else ():
            device = self._device(benchmark)
            rows = [
                BenchmarkRow(
                    benchmark.name,
                    arm.name,
                    device or "cuda",
                    evidence,
                    outcome,
                    target=benchmark.target,
                )
                for arm in patched
            ]
            if device:
                pairs, seconds = self.pairs or benchmark.pairs, self.seconds or benchmark.seconds
                sized = replace(benchmark, pairs=pairs, seconds=seconds)
                Measurement(case.name, sized, device, self.logs).fill(rows, original, patched)
                _announced(case, rows)
            benchmarks += rows

        return CaseResult(
            case=case.name,
            date=datetime.datetime.now(datetime.UTC).date().isoformat(),
            machine=self.machine,
            versions=_versions(case, original),
            patches=case.patch_hashes,
            checks=checks,
            benchmarks=benchmarks,
        )

    def _device(self, job: Job) -> str | None:
        """Where the job runs, or None if it needs a GPU that is not here."""
        if job.device != "cpu" and self.machine.gpu:
            return "cuda"
        return None if job.device == "gpu" else "cpu"


def _announced(case: Case, rows: list[R]) -> list[R]:
    for row in rows:
        progress.say(f"{case.name} {row.name}: {row.verdict}")
    return rows


def _versions(case: Case, arm: Arm) -> dict[str, str]:
    installed = {
        canonicalize_name(name): version for name, version in arm.python.distributions.items()
    }
    names = (canonicalize_name(Requirement(requirement).name) for requirement in case.requirements)
    return {name: installed[name] for name in names if name in installed}
