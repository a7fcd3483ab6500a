"""JSON files as people save them, with errors that name the file and the key."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fixed_scripts.common.errors import InputError

MAX_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Entry:
    """A value, and where it came from."""

    value: Any
    path: Path
    key: str = ""

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            if path.stat().st_size > MAX_BYTES:
                raise InputError(f"{path}: larger than the limit of {MAX_BYTES >> 20} MiB")
            # Given bytes, json recognises UTF-8, UTF-16 and their byte-order marks.
            entry = cls(json.loads(path.read_bytes()), path)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None
        except json.JSONDecodeError as error:
            line = error.doc.split("\n")[error.lineno - 1].strip()
            found = f"it reads {line[:40]!r}" if error.doc.strip() else "the file is empty"
            raise InputError(f"{path}: not valid JSON: {error}; {found}") from None
        except (RecursionError, ValueError) as error:
            raise InputError(f"{path}: not valid JSON: {error}") from None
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
        # The bounds of float32 also keep out NaN, and integers too large to convert.
        if type(self.value) not in (int, float) or not abs(self.value) < 3e38:
            raise self._must_be("a finite number")
        if not least <= self.value <= most:
            raise self._must_be(
                f"at least {least:g}" if self.value < least else f"at most {most:g}"
            )
        return float(self.value)

    def count(self) -> int:
        if not self.number(least=1).is_integer():
            raise self._must_be("a whole number")
        return int(self.value)

    def numbers(self, length: int) -> list[float]:
        if len(items := self.items()) != length:
            raise self._must_be(f"a list of {length} numbers")
        return [item.number() for item in items]

    def _must_be(self, what: str) -> InputError:
        return self.error(f"must be {what}, not {json.dumps(self.value)[:60]}")
