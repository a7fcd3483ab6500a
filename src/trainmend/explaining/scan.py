"""Searches logs block by block, and keeps only the first sighting of each sign."""

import re
from collections.abc import Iterable
from itertools import chain, islice, pairwise

from trainmend.explaining.phrases import Sieve
from trainmend.explaining.signatures import Sign, Signatures
from trainmend.explaining.window import PREFIX, Sighting, Window

NEAR_BYTES = 3000
# Each window begins with the end of the last, with room for what is near and for its prefixes.
_OVERLAP_BYTES = 2**14
# A log can consist of follow-on errors; past so many in a block, the first cause is not there.
_TRIES_PER_BLOCK = 200
# The end of a log, where most crashes are, is always searched.
_END_BYTES = 2**18
_ERROR = re.compile(rb"E(?:rror|xception)(?:: |[\r\n])")
# An exception's name begins its line, and may be all of it, as after a plain `assert`. The window
# leaves a prefix that follows a CR, or the quote that opens a line of a notebook.
_RAISED = re.compile(
    rb'[\r\n][ \t"]*+(?:(?:%s) *+)*+(?:what\(\): +)?' % PREFIX
    + rb"([\w.]++)(?:(?<=Error)|(?<=Exception))(?:: |(?<=\w{6})(?![^\r\n]))"
)


class Scan:
    def __init__(self, signatures: Signatures) -> None:
        self.found: dict[Sign, list[Sighting]] = {}
        """For each sign, the line that shows it and then those that had to be near."""
        self.first_error: Sighting | None = None
        """The first exception that does not merely follow from another rank's."""
        self.logs: list[str] = []
        self.empty = True
        self._follow_on = signatures.follow_on
        self._wanted = {Sign((phrase,)) for phrase in signatures.follow_on}
        for rule in signatures.rules:
            self._wanted |= {rule.sign, *map(Sign, (*rule.anywhere, *rule.unless))}
        clues = (clue for s in self._wanted for clue in (s.shows, *s.near, *s.not_on_line))
        self._sieve = Sieve(phrase for clue in clues for phrase in clue)

    def read(self, log: str, blocks: Iterable[bytes]) -> None:
        self.logs.append(log)
        overlap, line = b"", 1
        for block, following in pairwise(chain(filter(None, blocks), [b""])):
            self.empty = self.empty and block.isspace()
            data = overlap + block
            if len(following) < _END_BYTES or self._may_hold_news(data):
                self._search(Window(data, log, line, self._sieve))
            cut = max(len(data) - _OVERLAP_BYTES, 0)
            cut = data.rfind(b"\n", max(cut - _OVERLAP_BYTES, 0), cut) + 1 or cut
            overlap, line = data[cut:], line + data.count(b"\n", 0, cut)

    def place(self, sighting: Sighting) -> tuple[int, int]:
        return self.logs.index(sighting.log), sighting.line

    def _may_hold_news(self, data: bytes) -> bool:
        """Spares most blocks the removal of prefixes. Only a phrase that one splits can escape."""
        if _ERROR.search(data):
            return True
        candidates = self._sieve.sift(data)
        unseen = self._wanted - self.found.keys()
        return any(phrase in candidates for sign in unseen for phrase in sign.shows)

    def _search(self, window: Window) -> None:
        for sign in self._wanted - self.found.keys():
            if sightings := _first(sign, window):
                self.found[sign] = sightings
        if self.first_error is None and _ERROR.search(window.text):
            for error in islice(_RAISED.finditer(window.text), _TRIES_PER_BLOCK):
                if not window.touches(self._follow_on, *window.line_around(*error.span(1))):
                    self.first_error = window.sighting(*error.span(1))
                    break


def _first(sign: Sign, window: Window) -> list[Sighting]:
    if not all(map(window.may_hold, (sign.shows, *sign.near))):
        return []
    companions = [window.find(clue) for clue in sign.near]
    nearest = [next(spans, None) for spans in companions]
    for start, end in window.find(sign.shows):
        for index, spans in enumerate(companions):
            while (span := nearest[index]) and span[1] < start - NEAR_BYTES:
                nearest[index] = next(spans, None)
        if None in nearest:
            break
        near = [span for span in nearest if span and span[0] <= end + NEAR_BYTES]
        if len(near) == len(nearest):
            line = window.line_around(start, end)
            if not any(window.touches(clue, *line) for clue in sign.not_on_line):
                return [window.sighting(*span) for span in ((start, end), *near)]
    return []
