"""Phrases that match by their letters and digits alone, so that no wrapping hides one."""

import re
import string
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property

_LOWER_CASE = bytes(range(256)).lower()
_NOT_LETTERS = bytes(set(range(256)) - set(string.ascii_letters.encode()))
_NOT_ALPHANUMERIC = _NOT_LETTERS.translate(None, string.digits.encode())
_BETWEEN = rb"[^a-z0-9]*+"
_SHORTEST = 4
_WORD = 8


@dataclass(frozen=True)
class Phrase:
    """`*` is a gap of up to 120 characters; `#` is a number above 0, and `###` one above 99."""

    text: str

    def __post_init__(self) -> None:
        if self.text.lstrip().startswith(("*", "#")) or len(self.anchor) < _SHORTEST:
            raise ValueError(f"must start with text, and have {_SHORTEST} letters in a row")

    @cached_property
    def pieces(self) -> list[bytes]:
        return [_alphanumeric(piece) for piece in re.split(rb"[*#]", self.text.encode())]

    @cached_property
    def anchor(self) -> bytes:
        """Its longest run of letters: without its digits, a log is half the size."""
        return max(map(_letters, self.pieces), key=len)

    @cached_property
    def pattern(self) -> re.Pattern[bytes]:
        """For text in lower case."""
        tokens = re.findall(rb"#+|[*a-z0-9]", self.text.encode().lower())
        parts = [_BETWEEN + _translate(token) for token in tokens]
        pattern = b"".join(parts).replace(_BETWEEN + b".", b".").removeprefix(_BETWEEN)
        return re.compile(pattern + rb"(?![a-z0-9])", re.DOTALL)


def _translate(token: bytes) -> bytes:
    if token.startswith(b"#"):
        return rb"(?<!\d)[1-9](?:\s*+\d){%d,20}" % (len(token) - 1)
    return rb".{0,120}?" if token == b"*" else token


def _letters(text: bytes) -> bytes:
    return text.translate(_LOWER_CASE, _NOT_LETTERS)


def _alphanumeric(text: bytes) -> bytes:
    return text.translate(_LOWER_CASE, _NOT_ALPHANUMERIC)


class Sieve:
    """Tells in one pass which phrases may be in a text, however many phrases there are.

    Read as 8-byte words, a text that holds an anchor of 15 bytes or more has one word that lies
    wholly inside it. Python tests those words against a set far faster than it runs a regex.
    """

    def __init__(self, phrases: Iterable[Phrase]) -> None:
        self._short: set[Phrase] = set()
        self._by_word: dict[int, set[Phrase]] = defaultdict(set)
        for phrase in phrases:
            if len(phrase.anchor) < 2 * _WORD - 1:
                self._short.add(phrase)
                continue
            for offset in range(_WORD):
                self._by_word[_words(phrase.anchor[offset:])[-1]].add(phrase)
        self._words = frozenset(self._by_word)

    def sift(self, text: bytes) -> "Candidates":
        letters = _letters(text)
        met = self._words.intersection(_words(letters))
        return Candidates(text, letters, self._short.union(*(self._by_word[word] for word in met)))


class Candidates:
    """Each phrase is looked at only when asked for, and then once."""

    def __init__(self, text: bytes, letters: bytes, undecided: set[Phrase]) -> None:
        self._text, self._undecided = text, undecided
        self._holds_anchor = cache(letters.__contains__)
        self._present: set[Phrase] = set()

    def __contains__(self, phrase: Phrase) -> bool:
        if phrase in self._undecided:
            self._undecided.remove(phrase)
            if self._holds_anchor(phrase.anchor) and all(p in self._whole for p in phrase.pieces):
                self._present.add(phrase)
        return phrase in self._present

    @cached_property
    def _whole(self) -> bytes:
        return _alphanumeric(self._text)


def _words(data: bytes) -> memoryview:
    return memoryview(data)[: len(data) - len(data) % _WORD].cast("Q")
