"""Prints results as one table, with the evidence and any problems beneath it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trainmend.reporting.summary import COLUMNS, cells, describe_ratio
from trainmend.results import (
    NEEDS_GPU,
    BenchmarkRow,
    CaseResult,
    CheckRow,
    FigureRow,
    Recorded,
)

_STYLES = {"pass": "green", "fail": "bold red", "broken": "bold red"}


def show(columns: Sequence[str], sections: Sequence[Sequence[Sequence[str]]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(column, overflow="fold")
    for rows in sections:
        for row in rows:
            # Text, so that brackets in a log line or a claim are not read as markup.
            table.add_row(*(Text(cell, style=_STYLES.get(cell, "")) for cell in row))
        table.add_section()
    console = Console()
    if not console.is_terminal:
        console.width = 200
    console.print(table)


def show_results(
    results: Sequence[CaseResult], recorded: dict[str, Recorded | None], logs: Path
) -> None:
    show(("case", *COLUMNS), [list(_section(result, recorded[result.case])) for result in results])
    for result in results:
        for note in _notes(result, recorded[result.case], logs):
            print(note)
    print(f"\nThis run: {results[0].machine}\nLogs: {logs}")


def describe_recorded(recorded: Recorded | None) -> str:
    if recorded is None:
        return "none recorded"
    result = recorded.result
    state = "stale" if recorded.stale else "pass" if result.holds(strict=True) else "not all pass"
    return f"{state} ({result.machine.gpu}, {result.date})"


def _section(result: CaseResult, recorded: Recorded | None) -> Iterator[list[str]]:
    earlier = recorded.result.rows if recorded and not result.machine.gpu else []
    on_gpu = {(row.name, row.arm): row for row in earlier if row.device == "cuda"}
    case = result.case
    for row in result.rows:
        old = on_gpu.get((row.name, row.arm))
        if row.verdict != NEEDS_GPU or old is None:
            yield [case, row.title, row.device, *cells(row), row.verdict]
            case = ""
        if old and recorded:
            verdict = f"recorded: {'stale' if recorded.stale else old.verdict}"
            if row.verdict == NEEDS_GPU:
                verdict = f"{NEEDS_GPU}; {verdict}"
            yield [case, row.title, old.device, *cells(old), verdict]
            case = ""


def _notes(result: CaseResult, recorded: Recorded | None, logs: Path) -> Iterator[str]:
    yield result.case
    for row in result.rows:
        if row.problem:
            yield f"  {row.title}: {row.verdict.upper()}: {row.problem}"
            yield f"    see {logs / (row.problem_log or result.case)}"
        elif isinstance(row, CheckRow) and row.original_line:
            yield f"  {row.title}"
            yield f"    original: {row.original_line}"
            yield f"    patched:  {row.patched_line or 'ran to the end'}"
        if isinstance(row, FigureRow) and row.detail:
            yield f"  {row.title}: {row.detail} (limit {row.at_most:g} {row.unit})"
        if isinstance(row, BenchmarkRow) and row.control:
            yield f"  {row.title}: {row.workload}"
            yield (
                f"    {len(row.throughput['original'])} pairs, target {row.target:g}×; "
                f"control, original against original: {describe_ratio(row.control)}"
            )
            if row.verdict == "inconclusive":
                yield "    the bounds span the target: raise --pairs or --seconds"
    if recorded and not result.machine.gpu:
        yield f"  recorded on {recorded.result.date}: {recorded.result.machine}"
        if recorded.stale:
            yield "    stale: a patch or script has changed since"
