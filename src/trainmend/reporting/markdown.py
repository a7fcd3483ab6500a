"""Results as Markdown. Whatever a result says stays text."""

from collections.abc import Iterable, Sequence

from trainmend.reporting import summary
from trainmend.reporting.escaping import plain
from trainmend.results import Recorded


def of_all(found: Sequence[Recorded]) -> str:
    rows = [[each.result.case, *row] for each in found for row in summary.rows(each)]
    notes = (f"{each.result.case}, {note}" for each in found for note in summary.notes(each))
    return _table(("case", *summary.COLUMNS), rows) + _bullets(notes)


def of_case(recorded: Recorded) -> str:
    return _table(summary.COLUMNS, summary.rows(recorded)) + _bullets(summary.notes(recorded))


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(map(plain, cells))} |\n" for cells in (columns, *rows))
    return f"{head}{'|---' * len(columns)}|\n{''.join(body)}\n"


def _bullets(notes: Iterable[str]) -> str:
    return "".join(f"- {plain(note)}\n" for note in notes)
