"""What a run found, and the versioned JSON in which it is printed and recorded."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from trainmend import files
from trainmend.cases import Case
from trainmend.errors import SetupError
from trainmend.stats import Ratio

FORMAT = 1
NEEDS_GPU = "needs GPU"


@dataclass(frozen=True)
class Machine:
    python: str
    torch: str
    cpu: str
    cores: int
    gpu: str = ""
    driver: str = ""
    cuda: str = ""

    def __str__(self) -> str:
        hardware = f"{self.gpu}, driver {self.driver}" if self.gpu else f"{self.cpu}, no GPU"
        return f"{hardware}, {self.cores} cores, Python {self.python}, torch {self.torch}"


@dataclass
class Row:
    name: str
    arm: str
    device: str
    evidence: str
    outcome: str
    verdict: str = NEEDS_GPU
    problem: str = ""
    problem_log: str = ""
    logs: list[str] = field(default_factory=list)
    """Relative to the run's log folder."""

    @property
    def title(self) -> str:
        return self.name + self.arm.removeprefix("patched").replace("-", ": ", 1)


@dataclass
class CheckRow(Row):
    original_runs: int = 0
    original_failures: int = 0
    original_line: str = ""
    patched_runs: int = 0
    patched_failures: int = 0
    patched_line: str = ""
    crash_rate_bound: float | None = None


@dataclass
class BenchmarkRow(Row):
    target: float = 0.0
    unit: str = ""
    workload: str = ""
    throughput: dict[str, list[float]] = field(default_factory=dict)
    """For `original`, `patched` and `control`, one figure for each pair."""
    peak_bytes: dict[str, int] = field(default_factory=dict)
    ratio: Ratio | None = None
    control: Ratio | None = None


@dataclass
class FigureRow(Row):
    unit: str = ""
    at_most: float = 0.0
    value: float | None = None
    detail: str = ""


@dataclass
class CaseResult:
    case: str
    date: str
    machine: Machine
    versions: dict[str, str]
    patches: dict[str, str]
    checks: list[CheckRow]
    benchmarks: list[BenchmarkRow]
    figures: list[FigureRow] = field(default_factory=list)

    @property
    def rows(self) -> list[Row]:
        return [*self.checks, *self.benchmarks, *self.figures]

    def holds(self, *, strict: bool) -> bool:
        allowed = {"pass"} if strict else {"pass", "inconclusive"}
        return all(row.verdict in allowed | {NEEDS_GPU} for row in self.rows)

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}


@dataclass(frozen=True)
class Recorded:
    """A GPU result from an earlier run."""

    result: CaseResult
    stale: bool

    def to_json(self) -> dict[str, Any]:
        return {**self.result.to_json(), "stale": self.stale}


def record(result: CaseResult, folder: Path) -> Path:
    path = folder / f"{result.case}.json"
    files.write_bytes(path, json.dumps(result.to_json(), indent=1).encode() + b"\n")
    return path


def recorded(case: Case, folder: Path) -> Recorded | None:
    path = folder / f"{case.name}.json"
    if not path.is_file():
        return None
    result = load(path)
    return Recorded(result, stale=result.patches != case.patch_hashes)


def load(path: Path) -> CaseResult:
    with _reading(path) as data:
        return _from_json(data)


def load_run(path: Path) -> list[CaseResult]:
    """What `--json` prints, and a run's log folder keeps."""
    with _reading(path) as data:
        return [_from_json(case) for case in data["cases"]]


@contextmanager
def _reading(path: Path) -> Iterator[Any]:
    try:
        data = json.loads(files.read_text(path))
        if (version := data["format"]) != FORMAT:
            raise SetupError(f"{path}: format {version}; this trainmend reads format {FORMAT}")
        yield data
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SetupError(f"{path}: not a result file ({type(error).__name__}: {error})") from None


def _from_json(content: dict[str, Any]) -> CaseResult:
    data = {key: value for key, value in content.items() if key not in ("format", "recorded")}
    data["machine"] = Machine(**data["machine"])
    data["checks"] = [CheckRow(**row) for row in data["checks"]]
    data["benchmarks"] = [
        BenchmarkRow(**row | {key: Ratio(**row[key]) for key in ("ratio", "control") if row[key]})
        for row in data["benchmarks"]
    ]
    data["figures"] = [FigureRow(**row) for row in data.get("figures", ())]
    return CaseResult(**data)
