"""A stretch of a log, searched without the prefixes that launchers put on its lines."""

import heapq
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from trainmend.explaining.phrases import Phrase, Sieve
from trainmend.explaining.signatures import Clue

PREFIX = b"|".join(
    [
        rb"\[(?:[Rr]ank ?|default)\d++\]:?",  # torch and torchrun
        rb"\[\d++,\d++\]<std(?:out|err)>:",  # mpirun --tag-output
        rb"\[\d++\](?= )",  # MPICH
        rb'\{"log": ?"',  # Docker's JSON lines
        rb"\[?\d{4}-\d\d-\d\d[T ][\d:.,+]++Z?\]?(?: std(?:out|err) [FP])?",  # container logs
        rb"(?:\d[\d.]*+|[a-z][a-z0-9.-]*+(?<=\d)):(?= )",  # srun --label and pdsh
        rb"\(\w++ pid=\d++[^)\n]{0,40}\)",  # Ray
        rb"[a-z][a-z0-9_-]*+(?<=\d) ++\|",  # docker compose
    ]
)
_PREFIXES = re.compile(rb"\n(?: {0,4}+(?:%s))++" % PREFIX)
_RANK = re.compile(rb"\[(?:[Rr]ank ?|default|\d+,)(\d{1,9})\]|^ *\[?(\d{1,6})[]:] ")
_BEFORE, _AFTER = 160, 240


@dataclass(frozen=True)
class Sighting:
    log: str
    line: int
    rank: int | None
    text: str


class Window:
    def __init__(self, data: bytes, log: str, first_line: int, sieve: Sieve) -> None:
        self._data, self._log, self._first_line = data, log, first_line
        self.text = _PREFIXES.sub(b"\n", b"\n" + data)
        self._lower = self.text.lower()
        self._candidates = sieve.sift(self._lower)

    def may_hold(self, clue: Clue) -> bool:
        return bool(self._possible(clue))

    def find(self, clue: Clue) -> Iterator[tuple[int, int]]:
        """The spans of its phrases, in order."""
        found = (phrase.pattern.finditer(self._lower) for phrase in self._possible(clue))
        return heapq.merge(*(map(re.Match.span, matches) for matches in found))

    def touches(self, clue: Clue, start: int, end: int) -> bool:
        """Whether a phrase lies in that line, or in part, having been wrapped."""
        return any(
            match.start() < end and match.end() > start
            for phrase in self._possible(clue)
            for match in phrase.pattern.finditer(self._lower, max(start - _BEFORE, 0), end + _AFTER)
        )

    def line_around(self, start: int, end: int) -> tuple[int, int]:
        """A progress bar can make one line of a whole log, so this stops at a CR or at a length."""
        low, high = max(start - _BEFORE, 0), min(end + _AFTER, len(self.text))
        before = (self.text.rfind(mark, low, start) + 1 for mark in (b"\n", b"\r"))
        after = (self.text.find(mark, end, high) for mark in (b"\n", b"\r"))
        return max(low, *before), min((at for at in after if at >= 0), default=high)

    def sighting(self, start: int, end: int) -> Sighting:
        index = self.text.count(b"\n", 0, start) - 1
        low, high = self.line_around(start, end)
        rank = _RANK.search(self._lines[index][:200])
        return Sighting(
            self._log,
            self._first_line + index,
            int(rank[1] or rank[2]) if rank else None,
            printable(self.text[low:high].decode(errors="replace")),
        )

    @cached_property
    def _lines(self) -> list[bytes]:
        return self._data.split(b"\n")

    def _possible(self, clue: Clue) -> list[Phrase]:
        return [phrase for phrase in clue if phrase in self._candidates]


def printable(text: str) -> str:
    """One line, with nothing in it that a terminal would act on."""
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())
