"""Carries cases from their arms to their results."""

import datetime
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TypeVar

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from trainmend.base import progress
from trainmend.project import fingerprint
from trainmend.project.cases import Benchmark, Case, Figure, Job, Parity
from trainmend.proof import figures, parity
from trainmend.proof.arms import Arm
from trainmend.proof.parity import Comparison
from trainmend.proof.reproduction import CheckSetup, Reproduction
from trainmend.proof.results import (
    NEEDS,
    BenchmarkRow,
    CaseResult,
    CheckRow,
    FigureRow,
    Machine,
    ParityRow,
    Row,
)
from trainmend.proof.runner import Runner, most_processes
from trainmend.proof.throughput import Measurement
from trainmend.proof.workers import Lineup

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
        (result,) = self.prove_all([(case, original, patched)])
        return result

    def prove_all(self, cases: list[tuple[Case, Arm, list[Arm]]]) -> Iterator[CaseResult]:
        """All checks and parity come first. Each result then follows its case's measurements."""
        code = {case.name: fingerprint.of_case(case) for case, _, _ in cases}
        setups = [
            CheckSetup(case.name, check, self._device(check), original, patched)
            for case, original, patched in cases
            for check in case.checks
            if self.run_checks
        ]
        comparisons = {
            (case.name, job.name): Comparison(case.name, job, device, original, chosen)
            for case, original, patched in cases
            for job in case.parity
            if self.run_checks
            and (device := self._device(job))
            and (chosen := _arms_for(job, patched))
        }
        parity_runs = [run for each in comparisons.values() for run in each.runs]
        checked = Reproduction(self.runner, self.clean_runs).rows(setups, parity_runs)
        for case, _, _ in cases:
            _announced(case, checked.setdefault(case.name, []))
        labelled = [(_labelled(c, checked[c.name]), one, others) for c, one, others in cases]
        compared = {
            case.name: [
                row
                for job in case.parity
                for row in self._parity(case, job, patched, comparisons.get((case.name, job.name)))
            ]
            for case, _, patched in labelled
            if self.run_checks
        }
        with closing(Lineup(most_processes())) as lineup:
            planned = [self._plan(*each, lineup) for each in labelled]
            for (case, original, patched), measurements in zip(labelled, planned, strict=True):
                result = self._measure(case, original, patched, checked[case.name], measurements)
                yield replace(result, code=code[case.name], parity=compared.get(case.name, []))
        parity.drop_values(self.runner.logs)

    def unrun(self, case: Case, lacking: str) -> CaseResult:
        """The rows that it would have had, each saying what it needs."""

        def rows(kind: type[R], jobs: Sequence[Job], wanted: bool) -> list[R]:
            labels = case.evidence, case.outcome, f"{NEEDS}{lacking}"
            return [
                kind(job.name, "patched", self._device(job) or "cuda", *labels)
                for job in jobs
                if wanted
            ]

        return CaseResult(
            case=case.name,
            date=_today(),
            machine=self.machine,
            versions={},
            patches=case.patch_hashes,
            checks=rows(CheckRow, case.checks, self.run_checks),
            benchmarks=rows(BenchmarkRow, case.benchmarks, self.run_benchmarks),
            figures=rows(FigureRow, case.figures, self.run_benchmarks),
            code=fingerprint.of_case(case),
            parity=rows(ParityRow, case.parity, self.run_checks),
        )

    def _parity(
        self, case: Case, job: Parity, patched: list[Arm], comparison: Comparison | None
    ) -> list[ParityRow]:
        labels = self._device(job) or "cuda", case.evidence, case.outcome
        rows = [ParityRow(job.name, arm.name, *labels) for arm in _arms_for(job, patched)]
        for row in rows:
            row.tolerance, row.same_rng, row.because = job.tolerance, job.same_rng, job.because
        if comparison:
            parity.fill(rows, comparison, self.runner)
        return _announced(case, rows)

    def _plan(
        self, case: Case, original: Arm, patched: list[Arm], lineup: Lineup
    ) -> dict[str, Measurement]:
        """By name, the benchmarks that can run here."""
        planned, logs, steps = {}, self.runner.logs, self.runner.steps
        for job in case.benchmarks if self.run_benchmarks else ():
            if device := self._device(job):
                pairs, seconds = job.pairs, job.seconds
                if device == "cuda":
                    pairs, seconds = job.pairs_on_gpu, job.seconds_on_gpu
                sized = replace(job, pairs=self.pairs or pairs, seconds=self.seconds or seconds)
                planned[job.name] = Measurement(
                    case.name, sized, device, original, _arms_for(job, patched), logs, steps, lineup
                )
        return planned

    def _measure(
        self,
        case: Case,
        original: Arm,
        patched: list[Arm],
        checks: list[CheckRow],
        measurements: dict[str, Measurement],
    ) -> CaseResult:
        result = CaseResult(
            case=case.name,
            date=_today(),
            machine=self.machine,
            versions=_versions(case, original),
            patches=case.patch_hashes,
            checks=checks,
            benchmarks=[],
        )
        if self.run_benchmarks:
            for benchmark in case.benchmarks:
                chosen = _arms_for(benchmark, patched)
                measurement = measurements.get(benchmark.name)
                result.benchmarks += self._benchmark(case, benchmark, chosen, measurement)
            for figure in case.figures:
                result.figures += (
                    self._figure(case, figure, a) for a in _arms_for(figure, patched)
                )
        return result

    def _benchmark(
        self, case: Case, benchmark: Benchmark, patched: list[Arm], measurement: Measurement | None
    ) -> list[BenchmarkRow]:
        labels = self._device(benchmark) or "cuda", case.evidence, case.outcome
        rows = [
            BenchmarkRow(
                benchmark.name, arm.name, *labels, target=benchmark.target, floor=benchmark.floor
            )
            for arm in patched
        ]
        if measurement:
            measurement.fill(rows)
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


def _today() -> str:
    return datetime.datetime.now(datetime.UTC).date().isoformat()


def _labelled(case: Case, checks: list[CheckRow]) -> Case:
    """A measurement has no fault of its own: it bears the labels of the fix that it is about."""
    shown = any(row.evidence != "not reproduced" for row in checks)
    return case if shown else replace(case, evidence="not reproduced")


def _arms_for(job: Parity | Benchmark | Figure, patched: list[Arm]) -> list[Arm]:
    return [arm for arm in patched if not job.only or arm.name == f"patched-{job.only}"]


def _announced(case: Case, rows: list[R]) -> list[R]:
    for row in rows:
        progress.say(f"{case.name} {row.title}: {row.status}")
    return rows


def _versions(case: Case, arm: Arm) -> dict[str, str]:
    installed = {canonicalize_name(name): v for name, v in arm.python.distributions.items()}
    names = (canonicalize_name(Requirement(requirement).name) for requirement in case.requirements)
    return {name: installed[name] for name in names if name in installed}
