"""A case (`case.toml`): a claim, the checks that show it, and the benchmarks that price it."""

import re
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from trainmend import files, stats
from trainmend.packages import Package, Release, read_release
from trainmend.settings import Settings

EVIDENCE = ("reproduced", "fault-injected")
OUTCOMES = ("fixed", "recovered", "clearer error")
DEVICES = ("any", "cpu", "gpu")
RACE_FAILURES = 5
RACE_ATTEMPTS = 100
RACE_CLEAN_RUNS = 29


@dataclass(frozen=True)
class Job:
    """A script of the case, run once in each arm."""

    name: str
    script: Path
    args: tuple[str, ...]
    device: str
    timeout: int


@dataclass(frozen=True)
class Check(Job):
    evidence: str
    outcome: str
    signature: tuple[str, ...]
    signal: str
    patched_prints: tuple[str, ...]
    race: bool
    exclusive: bool
    forks: bool


@dataclass(frozen=True)
class Benchmark(Job):
    target: float
    pairs: int
    pairs_on_gpu: int
    seconds: int
    seconds_on_gpu: int
    only: str
    """The package whose arm is measured, where each has its own; empty for all."""


@dataclass(frozen=True)
class Figure(Job):
    unit: str
    at_most: float
    only: str


@dataclass(frozen=True)
class Case:
    name: str
    folder: Path
    claim: str
    evidence: str
    outcome: str
    packages: tuple[Package, ...]
    each_alone: bool
    scripts: tuple[Path, ...]
    """The parts of `fixed_scripts` that it measures."""
    requires: tuple[str, ...]
    programs: tuple[str, ...]
    oldest_torch: str
    assets: dict[str, Release]
    opt_in: bool
    checks: tuple[Check, ...]
    benchmarks: tuple[Benchmark, ...]
    figures: tuple[Figure, ...]

    @property
    def requirements(self) -> list[str]:
        """What its arms import, apart from torch."""
        pinned = [p.release.requirement for p in self.packages if not p.installed]
        return [*pinned, *self.requires]

    @property
    def patch_hashes(self) -> dict[str, str]:
        """An arm carries its packages' whole series, since that is what users install."""
        patches = {patch.name: patch.sha256 for each in self.packages for patch in each.patches}
        return patches | {
            f"fixed_scripts/{p.name}": files.sha256_of_source(p) for p in self.scripts
        }


def load(folder: Path, find_package: Callable[[str], Package], scripts: Path) -> Case:
    settings = Settings.load(folder / "case.toml")
    evidence, outcome = settings.choice("evidence", EVIDENCE), settings.choice("outcome", OUTCOMES)
    case = Case(
        name=folder.name,
        folder=folder,
        claim=settings.get("claim", str),
        evidence=evidence,
        outcome=outcome,
        packages=_packages(settings, find_package),
        each_alone=settings.get("each_alone", bool, False),
        scripts=tuple(scripts / name for name in settings.strings("scripts")),
        requires=_requirements(settings),
        oldest_torch=settings.matching("oldest_torch", r"\d+(\.\d+)*", "a version", "0"),
        programs=settings.strings("programs"),
        assets=dict(_asset(table) for table in settings.tables("asset")),
        opt_in=settings.get("opt_in", bool, False),
        checks=tuple(
            _check(table, folder, evidence, outcome) for table in settings.tables("check")
        ),
        benchmarks=tuple(_benchmark(table, folder) for table in settings.tables("benchmark")),
        figures=tuple(_figure(table, folder) for table in settings.tables("figure")),
    )
    settings.close()
    if not case.checks:
        raise settings.error("check", "is missing: a case needs at least one [[check]]")
    for path in case.scripts:
        if not path.exists():
            raise settings.error("scripts", f"names {path.name}, which is not in {scripts}")
    alone = [package.module for package in case.packages if case.each_alone]
    for only in (job.only for jobs in (case.benchmarks, case.figures) for job in jobs):
        if only and only not in alone:
            raise settings.error("only", f"is {only!r}, which has no arm of its own (`each_alone`)")
    names = [job.name for job in (*case.checks, *case.benchmarks, *case.figures)]
    for name in names:
        if names.count(name) > 1:
            raise settings.error("name", f"{name!r} is used twice")
    return case


def _packages(settings: Settings, find_package: Callable[[str], Package]) -> tuple[Package, ...]:
    found = {}
    for name in settings.strings("patches"):
        package = find_package(name.partition("/")[0])
        if name not in (patch.name for patch in package.patches):
            raise settings.error("patches", f"names {name}, which is not in {package.folder}")
        found[package.name] = package
    return tuple(found.values())


def _requirements(settings: Settings) -> tuple[str, ...]:
    requirements = settings.strings("requires")
    for requirement in requirements:
        try:
            Requirement(requirement)
        except InvalidRequirement:
            raise settings.error("requires", f"holds {requirement!r}: not a requirement") from None
    return requirements


def _asset(settings: Settings) -> tuple[str, Release]:
    asset = settings.name(), read_release(settings, None)
    settings.close()
    return asset


def _job(settings: Settings, folder: Path, default_script: str) -> Job:
    script = folder / settings.get("script", str, default_script)
    if not script.is_file():
        raise settings.error("script", f"is {script.name}, which is not in {folder}")
    return Job(
        name=settings.name(),
        script=script,
        args=settings.strings("args"),
        device=settings.choice("device", DEVICES, "any"),
        timeout=settings.at_least("timeout", 1, 300),
    )


def _check(settings: Settings, folder: Path, evidence: str, outcome: str) -> Check:
    check = Check(
        **vars(_job(settings, folder, "reproduce.py")),
        evidence=settings.choice("evidence", EVIDENCE, evidence),
        outcome=settings.choice("outcome", OUTCOMES, outcome),
        signature=_patterns(settings, "signature"),
        signal=settings.get("signal", str, "").upper(),
        patched_prints=_patterns(settings, "patched_prints"),
        race=settings.get("race", bool, False),
        exclusive=settings.get("exclusive", bool, False),
        forks=settings.get("forks", bool, False),
    )
    settings.close()
    if not check.signature:
        raise settings.error("signature", "is missing: say how the original fails")
    if check.signal and check.signal not in signal.Signals.__members__:
        raise settings.error("signal", f"must be a name such as SIGSEGV, not {check.signal!r}")
    return check


def _patterns(settings: Settings, key: str) -> tuple[str, ...]:
    patterns = settings.strings(key)
    for pattern in patterns:
        try:
            matches_anything = re.search(pattern, "")
        except re.error as error:
            raise settings.error(key, f"holds {pattern!r}: {error}") from None
        if matches_anything:
            raise settings.error(key, f"holds {pattern!r}, which matches an empty log")
    return patterns


def _benchmark(settings: Settings, folder: Path) -> Benchmark:
    pairs = settings.at_least("pairs", stats.MIN_PAIRS, 5)
    seconds = settings.at_least("seconds", 1, 6)
    benchmark = Benchmark(
        **vars(_job(settings, folder, "throughput.py")),
        target=settings.get("target", float, stats.NO_LOSS),
        pairs=pairs,
        pairs_on_gpu=settings.at_least("pairs_on_gpu", stats.MIN_PAIRS, pairs),
        seconds=seconds,
        seconds_on_gpu=settings.at_least("seconds_on_gpu", 1, seconds),
        only=settings.get("only", str, ""),
    )
    settings.close()
    if not 0 < benchmark.target < float("inf"):
        raise settings.error("target", f"must be a positive ratio, not {benchmark.target}")
    return benchmark


def _figure(settings: Settings, folder: Path) -> Figure:
    figure = Figure(
        **vars(_job(settings, folder, "figure.py")),
        unit=settings.get("unit", str),
        at_most=settings.get("at_most", float),
        only=settings.get("only", str, ""),
    )
    settings.close()
    return figure
