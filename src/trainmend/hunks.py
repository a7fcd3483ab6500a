"""Reads the hunks of one file's diff, and finds the one place where each belongs."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass

from trainmend.errors import SetupError
from trainmend.series import Diff

_HEADER = re.compile(rb"@@ -(\d+)(?:,(\d+))? \+\d+(?:,(\d+))? @@")
_MORE_THAN_TEXT = (b"deleted file", b"rename ", b"copy ", b"old mode", b"GIT binary", b"Binary ")


@dataclass(frozen=True)
class Hunk:
    start: int
    """The number of lines before it, in the file that it was made from."""
    old: list[bytes]
    new: list[bytes]
    ends_file: bool

    def places(self, lines: list[bytes], first: int) -> list[int]:
        """As with git, a hunk made at either end of a file must match there."""
        last = len(lines) - len(self.old)
        found = [
            at
            for at in range(first, last + 1)
            if lines[at : at + len(self.old)] == self.old
            and (at == 0 or self.start > 0)
            and (at == last or not self.ends_file)
        ]
        return [self.start] if self.start in found else found


def split_lines(data: bytes) -> list[bytes]:
    """At line feeds only: a lone carriage return is part of its line."""
    return io.BytesIO(data).readlines()


def parse(diff: Diff) -> Iterator[Hunk]:
    lines = split_lines(diff.data)[::-1]
    while lines and not lines[-1].startswith(b"@@"):
        if lines.pop().startswith(_MORE_THAN_TEXT):
            raise SetupError(f"it does more to {diff.name} than edit text, as only a wheel can")
    while lines and lines[-1].startswith(b"@@"):
        yield _take_hunk(lines, diff.name)
    # What is left may be format-patch's signature, but no line that a wrong count has cut off.
    if lines and lines[-1].startswith((b"+", b"-", b" ")) and lines[-1] != b"-- \n":
        raise _malformed(diff.name)


def _take_hunk(lines: list[bytes], name: str) -> Hunk:
    if not (header := _HEADER.match(lines.pop())):
        raise _malformed(name)
    start, old_count, new_count = (int(number or 1) for number in header.groups())
    old: list[bytes] = []
    new: list[bytes] = []
    mark = b""
    while len(old) < old_count or len(new) < new_count:
        line = lines.pop() if lines else b""
        # Editors strip the space from a blank line of context.
        mark, text = (b" ", line) if line == b"\n" else (line[:1], line[1:])
        if mark not in (b" ", b"-", b"+"):
            raise _malformed(name)
        if lines and lines[-1].startswith(b"\\"):  # "No newline at end of file"
            lines.pop()
            text = text.removesuffix(b"\n")
        old += [text] * (mark != b"+")
        new += [text] * (mark != b"-")
    if (len(old), len(new)) != (old_count, new_count):
        raise _malformed(name)
    return Hunk(start - bool(old_count), old, new, ends_file=mark != b" ")


def _malformed(name: str) -> SetupError:
    return SetupError(f"a hunk of {name} does not have the lines that its header counts")
