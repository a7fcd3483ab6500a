"""What the Markdown and the page both say of a result."""

from collections.abc import Iterator

from trainmend import table
from trainmend.results import BenchmarkRow, FigureRow, Recorded

COLUMNS = ("check", "on", "original", "patched", "evidence", "outcome", "verdict")


def headline(row: BenchmarkRow) -> str:
    """Rounding must not make a miss look like a pass."""
    if not row.ratio:
        return row.verdict
    ratio = f"{row.ratio.mean:.{3 if row.ratio.mean < 1.1 else 2}f}×"
    return ratio if row.verdict == "pass" else f"{ratio}, {row.verdict}"


def rows(recorded: Recorded) -> list[list[str]]:
    return [
        [row.title, row.device, *table.cells(row), "stale" if recorded.stale else row.verdict]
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
                f"{row.target:g}×, control {table.describe_ratio(row.control)}."
            )
            if all(row.peak_bytes.values()):
                before, after = (row.peak_bytes[arm] / 2**30 for arm in ("original", "patched"))
                note += f" torch's peak memory is {before:.1f} GiB, and {after:.1f} patched."
            yield note
    yield f"{recorded.result.machine}; {recorded.result.date}."
