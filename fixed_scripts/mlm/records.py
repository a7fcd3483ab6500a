"""The records of a FASTA, text or CSV file, in pieces whose size does not depend on the file."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fixed_scripts.common.errors import InputError
from fixed_scripts.mlm import table, textfile

FORMATS = ("fasta", "text", "csv")
PIECE = 55440
"""Characters. Every number up to 12 divides it, so that a cut keeps k-mers in frame."""

_SUFFIXES = {
    **dict.fromkeys([".fa", ".faa", ".fas", ".fasta", ".ffn", ".fna", ".fsa"], "fasta"),
    **dict.fromkeys([".csv", ".tsv", ".tab"], "csv"),
}
_OTHER_SUFFIXES = {".arrow", ".fastq", ".fq", ".gb", ".gbk", ".json", ".jsonl", ".parquet", ".xls"}
_NOT_A_RESIDUE = re.compile(r"[^A-Za-z*.\-]")


class Piece(NamedTuple):
    line: int
    """Where its record begins."""
    text: str
    last: bool


def find_format(path: Path) -> str:
    suffix = Path(re.sub(r"\.(b?gz|bz2|xz)$", "", path.name.lower())).suffix
    if suffix in _OTHER_SUFFIXES:
        raise InputError(f"{path}: {suffix} files are not read; convert it to FASTA, text or CSV")
    if suffix in _SUFFIXES:
        return _SUFFIXES[suffix]
    starts = (text.lstrip()[:1] for _, text in textfile.chunks(path))
    return "fasta" if next((c for c in starts if c not in ";#"), "") == ">" else "text"


def read(path: Path, file_format: str, column: str | None = None) -> Iterator[Piece]:
    if file_format == "fasta":
        return _cut(_fasta_parts(path), at_spaces=False)
    if file_format == "csv":
        parts = (Piece(line, cell, True) for line, cell in table.cells(path, column))
    else:
        parts = (Piece(line, text, text.endswith("\n")) for line, text in textfile.chunks(path))
    return _cut(parts, at_spaces=True)


def _fasta_parts(path: Path) -> Iterator[Piece]:
    header, kind = 0, ""
    for line, text in textfile.chunks(path):
        letters = "".join(text.split())
        if not kind and (kind := letters[:1]) == ">":
            yield Piece(header, "", True)
            header = line
        if kind not in ">;#":
            if not header:
                raise InputError(
                    f"{path}, line {line}: {text.strip()[:30]!r} comes before any `>` header. For "
                    "a sequence on each line, pass --file_format text --line_by_line."
                )
            if odd := _NOT_A_RESIDUE.search(letters):
                raise InputError(
                    f"{path}, line {line}: {odd[0]!r} is no residue. A sequence holds letters, "
                    "`*`, `-` and `.`, and a header begins its own line."
                )
            yield Piece(header, letters.upper(), False)
        if text.endswith("\n"):
            kind = ""
    yield Piece(header, "", True)


def _cut(parts: Iterator[Piece], *, at_spaces: bool) -> Iterator[Piece]:
    """The cuts depend on a record's text alone, never on how its lines were wrapped."""
    held, begun = "", False
    for line, text, last in parts:
        held += text if held else text.lstrip()
        if last:
            held = held.rstrip() if at_spaces else held.rstrip("*")  # `*` closes a protein
        while len(held) > PIECE:
            space = held.rfind(" ", 1, PIECE) if at_spaces else -1
            cut = space if space > 0 else PIECE
            yield Piece(line, held[:cut], False)
            held, begun = held[cut:], True
        if last:
            if held or begun:
                yield Piece(line, held, True)
            held, begun = "", False
