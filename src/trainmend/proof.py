"""Carries cases from their arms to their results."""

import datetime
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from trainmend import figures, progress
from trainmend.arms import Arm
from trainmend.cases import Benchmark, Case, Figure, Job
from trainmend.reproduction import Placed, Reproduction
from trainmend.results import BenchmarkRow, CaseResult, CheckRow, FigureRow, Machine, Row
from trainmend.runner import Runner
from trainmend.throughput import Measurement

R = TypeVar("R", bound=Row)


@dataclass(frozen=True)
class Proof:
    machine: Machine
    runner: Runner
    run_checks: bool = True
    run_benchmarks: bool = True
    clean_runs: int | None = None
    pairs: int | None = None
    seconds: int | None = None

    def prove(self, case: Case, original: Arm, patched: list[Arm]) -> CaseResult:
        return next(self.prove_all([(case, original, patched)]))

    def prove_all(self, cases: list[tuple[Case, Arm, list[Arm]]]) -> Iterator[CaseResult]:
        """All the checks come first. Each result then follows its case's measurements."""
        placed = [
            Placed(case.name, check, self._device(check), original, patched)
            for case, original, patched in cases
            for check in case.checks
            if self.run_checks
        ]
        checked = Reproduction(self.runner, self.clean_runs).rows(placed)
        for case, _, _ in cases:
            _announced(case, checked.setdefault(case.name, []))
        for case, original, patched in cases:
            yield self._measure(case, original, patched, checked[case.name])

    def _measure(
        self, case: Case, original: Arm, patched: list[Arm], checks: list[CheckRow]
    ) -> CaseResult:
        result = CaseResult(
            case=case.name,
            date=datetime.datetime.now(datetime.UTC).date().isoformat(),
            machine=self.machine,
            versions=_versions(case, original),
            patches=case.patch_hashes,
            checks=checks,
            benchmarks=[],
        )
        if self.run_benchmarks:
            # A measurement has no fault of its own: it bears the labels of the fix that it prices.
            shown = any(row.evidence != "not reproduced" for row in result.checks)
            labelled = case if shown else replace(case, evidence="not reproduced")
            for benchmark in case.benchmarks:
                chosen = _arms_for(benchmark, patched)
                result.benchmarks += self._benchmark(labelled, benchmark, original, chosen)
            for figure in case.figures:
                result.figures += (
                    self._figure(labelled, figure, a) for a in _arms_for(figure, patched)
                )
        return result

    def _benchmark(
        self, case: Case, benchmark: Benchmark, original: Arm, patched: list[Arm]
    ) -> list[BenchmarkRow]:
        device = self._device(benchmark)
        labels = device or "cuda", case.evidence, case.outcome
        rows = [
            BenchmarkRow(benchmark.name, arm.name, *labels, target=benchmark.target)
            for arm in patched
        ]
        if device:
            pairs, seconds = benchmark.pairs, benchmark.seconds
            if device == "cuda":
                pairs, seconds = benchmark.pairs_on_gpu, benchmark.seconds_on_gpu
            sized = replace(benchmark, pairs=self.pairs or pairs, seconds=self.seconds or seconds)
            Measurement(case.name, sized, device, self.runner.logs).fill(rows, original, patched)
        return _announced(case, rows)

    def _figure(self, case: Case, figure: Figure, arm: Arm) -> FigureRow:
        device = self._device(figure)
        labels = device or "cuda", case.evidence, case.outcome
        row = FigureRow(figure.name, arm.name, *labels, unit=figure.unit, at_most=figure.at_most)
        if device:
            figures.fill(row, figure, arm, case.name, self.runner)
        return _announced(case, [row])[0]

    def _device(self, job: Job) -> str | None:
        """Where the job runs, or None if it needs a GPU that is not here."""
        if job.device != "cpu" and self.machine.gpu:
            return "cuda"
        return None if job.device == "gpu" else "cpu"


def _arms_for(job: Benchmark | Figure, patched: list[Arm]) -> list[Arm]:
    return [arm for arm in patched if not job.only or arm.name == f"patched-{job.only}"]


def _announced(case: Case, rows: list[R]) -> list[R]:
    for row in rows:
        progress.say(f"{case.name} {row.title}: {row.verdict}")
    return rows


def _versions(case: Case, arm: Arm) -> dict[str, str]:
    installed = {canonicalize_name(name): v for name, v in arm.python.distributions.items()}
    names = (canonicalize_name(Requirement(requirement).name) for requirement in case.requirements)
    return {name: installed[name] for name in names if name in installed}
