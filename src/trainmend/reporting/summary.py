"""What the terminal, the Markdown and the page all say of a result."""

import statistics
from collections.abc import Iterator

from trainmend.results import BenchmarkRow, CheckRow, FigureRow, Recorded, Row
from trainmend.stats import Ratio

COLUMNS = ("check", "on", "original", "patched", "evidence", "outcome", "verdict")


def cells(row: Row) -> list[str]:
    original = patched = "-"
    if isinstance(row, CheckRow):
        if row.original_runs:
            original = f"fault in {row.original_failures}/{row.original_runs}"
        if row.patched_runs:
            patched = f"failed {row.patched_failures}/{row.patched_runs}"
        if row.verdict == "pass":
            patched = f"fault in 0/{row.patched_runs}"
        if row.crash_rate_bound is not None:
            patched += f", rate < {row.crash_rate_bound:.1%}"
    elif isinstance(row, BenchmarkRow) and row.ratio:
        rate = statistics.geometric_mean(row.throughput["original"] + row.throughput["control"])
        original = f"{rate:,.{0 if rate >= 100 else 2}f} {row.unit}/s"
        patched = describe_ratio(row.ratio)
    elif isinstance(row, FigureRow) and row.value is not None:
        patched = f"{row.value:.3g} {row.unit}"
    return [original, patched, row.evidence, row.outcome]


def describe_ratio(ratio: Ratio) -> str:
    return f"{ratio.mean:.3f}× ({ratio.lower:.3f}–{ratio.upper:.3f})"


def headline(row: BenchmarkRow) -> str:
    """Rounding must not make a miss look like a pass."""
    if not row.ratio:
        return row.verdict
    ratio = f"{row.ratio.mean:.{3 if row.ratio.mean < 1.1 else 2}f}×"
    return ratio if row.verdict == "pass" else f"{ratio}, {row.verdict}"


def rows(recorded: Recorded) -> list[list[str]]:
    return [
        [row.title, row.device, *cells(row), "stale" if recorded.stale else row.verdict]
        for row in recorded.result.rows
    ]


def notes(recorded: Recorded) -> Iterator[str]:
    for row in recorded.result.rows:
        if row.problem:
            yield f"{row.title}: {row.problem}"
        elif isinstance(row, FigureRow) and row.detail:
            yield f"{row.title}: {row.detail}."
        elif isinstance(row, BenchmarkRow) and row.control:
            note = (
                f"{row.title}: {row.workload}. {len(row.throughput['original'])} pairs, target "
                f"{row.target:g}×, control {describe_ratio(row.control)}."
            )
            if all(row.peak_bytes.values()):
                before, after = (row.peak_bytes[arm] / 2**30 for arm in ("original", "patched"))
                note += f" torch's peak memory is {before:.1f} GiB, and {after:.1f} patched."
            yield note
    yield f"{recorded.result.machine}; {recorded.result.date}."
