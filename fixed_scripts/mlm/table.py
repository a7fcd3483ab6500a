"""One column of a CSV file, whatever its delimiter and whatever stands above its header."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fixed_scripts.common.errors import InputError
from fixed_scripts.common.textfiles import is_fence
from fixed_scripts.mlm import textfile

USUAL_COLUMNS = ("text", "sequence", "sequences", "seq")
LONGEST_ROW = 2**24
HEADER_WITHIN = 50
TITLE_LINES = 4

_DELIMITERS = ",;\t|"


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    found: list[int]


def cells(path: Path, column: str | None) -> Iterator[tuple[int, str]]:
    """Each row's line number and its text."""
    csv.field_size_limit(LONGEST_ROW)
    lines = textfile.lines(path, longest=LONGEST_ROW)
    top = list(itertools.islice(lines, HEADER_WITHIN))
    above, delimiter, header, [index] = _find_header(top, path, column)
    below: Iterator[str] = itertools.chain(top[above:], lines)
    if any(map(is_fence, top[:above])):
        below = ("\n" if is_fence(text) else text for text in below)
    rows = csv.reader(below, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = above + 1
    try:
        for row in rows:
            names = _names(row)
            if any(names) and names != header:  # files that were joined repeat their header
                if len(row) <= index or any(names[len(header) :]):
                    raise InputError(
                        f"{path}, line {line}: {len(row)} cell(s), but the header has "
                        f"{len(header)}. Put text that holds {delimiter!r} or a line break in "
                        "double quotes, and remove any notes below the table."
                    )
                yield line, row[index]
            line = above + rows.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}; check its double quotes") from None


def _find_header(top: list[str], path: Path, column: str | None) -> _Header:
    wanted = _names([column]) if column else USUAL_COLUMNS
    candidates = list(_candidate_headers(top, wanted))
    if not candidates:
        first = next(filter(None, map(str.strip, top)), "")
        raise InputError(
            f"{path}: no header names a column {' or '.join(map(repr, wanted))}; the file begins "
            f"{first[:80]!r}. Name the column with --text_column, or add a header."
        )
    # A lone "Sequences" just above a wider header is a title.
    near = (one for one in candidates if one.line <= candidates[0].line + TITLE_LINES)
    header = next((one for one in near if sum(map(bool, one.names)) > 1), candidates[0])
    if len(header.found) > 1:
        raise InputError(
            f"{path}, line {header.line}: the columns {[header.names[i] for i in header.found]} "
            "could each hold the text; give one a name of its own, and pass it as --text_column"
        )
    if not column:
        _require_no_header_above(header, top, path)
    return header


def _require_no_header_above(header: _Header, top: list[str], path: Path) -> None:
    """Under the header `id,kind,body`, the row `1,text,…` is no header."""
    for line, text in enumerate(top[: header.line - 1], 1):
        names = _names_in(text, header.delimiter)
        if 1 < len(names) == len(header.names) and all(names[1:]):  # pandas leaves the first empty
            raise InputError(
                f"{path}: the header could be line {line}, {text.strip()[:80]!r}, or line "
                f"{header.line}; name the column with --text_column"
            )


def _candidate_headers(top: list[str], wanted: Sequence[str]) -> Iterator[_Header]:
    for line, text in enumerate(top, 1):
        for delimiter in sorted(_DELIMITERS, key=text.count, reverse=True):
            names = _names_in(text, delimiter)
            if found := [index for index, name in enumerate(names) if name in wanted]:
                yield _Header(line, delimiter, names, found)


def _names_in(line: str, delimiter: str) -> list[str]:
    return _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))


def _names(row: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in row]
