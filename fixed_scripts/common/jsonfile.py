"""JSON files as people save them, with errors that name the file and the key."""

import json
import logging
import math
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path
from typing import Any, Self

from fixed_scripts.common import spelling, textfiles
from fixed_scripts.common.errors import InputError

# json5 is slow, and longer files are not edited by hand.
MAX_LOOSE_CHARACTERS = 100_000

logger = logging.getLogger("training")


@dataclass(frozen=True)
class Entry:
    """A value, and where it came from."""

    value: Any
    path: Path
    key: str = ""

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls.parse(textfiles.read(path, detect=json.detect_encoding), path)

    @classmethod
    def parse(cls, text: str, source: Path) -> Self:
        entry = cls(_parse(text, source), source)
        entry.table()
        return entry

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.path}: {f'`{self.key}`' if self.key else 'the file'} {problem}")

    def __getitem__(self, name: str) -> "Entry":
        entry = Entry(self.table().get(name), self.path, f"{self.key}.{name}".lstrip("."))
        if name not in self.value:
            raise entry.error("is missing")
        return entry

    def table(self) -> dict[str, Any]:
        if not isinstance(self.value, dict):
            raise self._must_be("an object")
        return self.value

    def items(self) -> list["Entry"]:
        if not isinstance(self.value, list):
            raise self._must_be("a list")
        return [Entry(item, self.path, f"{self.key}[{i}]") for i, item in enumerate(self.value)]

    def text(self) -> str:
        if not (isinstance(self.value, str) and self.value.strip() and "\0" not in self.value):
            raise self._must_be("a string that is not empty")
        return self.value

    def number(self, least: float = -math.inf, most: float = math.inf) -> float:
        value: Any = spelling.unquoted(self.value) if isinstance(self.value, str) else self.value
        # The bounds of float32 also keep out NaN, and integers too large to convert.
        if type(value) not in (int, float) or not abs(value) < 3e38:
            raise self._must_be("a finite number")
        if not least <= value <= most:
            raise self._must_be(f"at least {least:g}" if value < least else f"at most {most:g}")
        return float(value)

    def count(self) -> int:
        if not (number := self.number(least=1)).is_integer():
            raise self._must_be("a whole number")
        return int(number)

    def numbers(self, length: int) -> list[float]:
        if len(items := self.items()) != length:
            raise self._must_be(f"a list of {length} numbers")
        return [item.number() for item in items]

    def _must_be(self, what: str) -> InputError:
        return self.error(f"must be {what}, not {json.dumps(self.value)[:60]}")


def _parse(text: str, path: Path) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = text.split("\n")[error.lineno - 1].strip()
        found = f"it reads {line[:40]!r}" if text.strip() else "the file is empty"
        problem = f"{path}: not valid JSON: {error}; {found}"
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}: not valid JSON: {error}") from None
    if (value := _parse_loosely(text)) is None:
        raise InputError(problem)
    logger.warning("%s. It is read as JSON5; other programs may refuse it.", problem)
    return value


def _parse_loosely(text: str) -> Any:
    """Allows comments, trailing commas, and the fence of a Markdown block. None if that fails."""
    if len(text) > MAX_LOOSE_CHARACTERS:
        return None
    try:
        import json5

        return json5.loads("\n".join(filterfalse(textfiles.is_fence, text.split("\n"))))
    except (ModuleNotFoundError, RecursionError, ValueError):
        return None
