"""Reads a package's patches, which are in `git format-patch` form."""

import email
import email.policy
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from trainmend import files
from trainmend.errors import SetupError

_FILE_HEADER = re.compile(rb"^diff --git a/\S+ b/(\S+)\n(new file mode)?", re.MULTILINE)


@dataclass(frozen=True)
class Diff:
    """What one patch does to one file."""

    path: Path
    name: str
    data: bytes
    is_new: bool


@dataclass(frozen=True)
class Patch:
    path: Path
    data: bytes
    subject: str
    case: str
    upstream_status: str
    touched: tuple[str, ...]
    added: tuple[str, ...]

    @property
    def name(self) -> str:
        return f"{self.path.parent.name}/{self.path.name}"

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    @property
    def diffs(self) -> tuple[Diff, ...]:
        return split(self.path, self.data)[1]

    def with_diffs(self, diffs: Sequence[Diff]) -> Self:
        """Other diffs under this patch's name, without its message: it is only for applying."""
        return replace(
            self,
            data=b"".join(diff.data for diff in diffs),
            touched=tuple(diff.name for diff in diffs),
            added=tuple(diff.name for diff in diffs if diff.is_new),
        )


def load(folder: Path) -> tuple[Patch, ...]:
    paths = sorted(
        path
        for path in folder.iterdir()
        if path.suffix.lower() == ".patch" and not path.name.startswith(".")
    )
    for number, path in enumerate(paths, start=1):
        if not path.name.startswith(f"{number:04}-"):
            raise SetupError(f"{path}: expected patch {number:04} here; a series has no gaps")
    return tuple(parse(path, files.read_bytes(path)) for path in paths)


def parse(path: Path, data: bytes) -> Patch:
    data = normalized(data)
    message, diffs = split(path, data)
    if not diffs:
        raise SetupError(f"{path}: holds no diff; expected the output of `git format-patch`")
    subject = email.message_from_string(message, policy=email.policy.default)["Subject"]
    if not subject:
        raise SetupError(f"{path}: has no `Subject:` header")
    return Patch(
        path=path,
        data=data,
        subject=re.sub(r"^\[PATCH[^]]*\]\s*", "", str(subject)),
        case=_trailer(path, message, "Case"),
        upstream_status=_trailer(path, message, "Upstream-Status"),
        touched=tuple(diff.name for diff in diffs),
        added=tuple(diff.name for diff in diffs if diff.is_new),
    )


def normalized(data: bytes) -> bytes:
    data = data.lstrip(b" \t\r\n")
    # Only a file converted as a whole: a CR in a hunk alone belongs to upstream's line.
    if data.partition(b"\n")[0].endswith(b"\r"):
        data = data.replace(b"\r\n", b"\n")
    return data.rstrip(b"\n") + b"\n"


def split(path: Path, data: bytes) -> tuple[str, tuple[Diff, ...]]:
    """The text before the first diff, and the diff of each file."""
    headers = list(_FILE_HEADER.finditer(data))
    bounds = [*(header.start() for header in headers), len(data)]
    diffs = tuple(
        Diff(path, header[1].decode(errors="replace"), data[header.start() : end], bool(header[2]))
        for header, end in zip(headers, bounds[1:], strict=True)
    )
    for diff in diffs:
        if not files.stays_inside(diff.name):
            raise SetupError(f"{path}: changes {diff.name}, which is outside the package")
    return data[: bounds[0]].decode(errors="replace"), diffs


def _trailer(path: Path, message: str, key: str) -> str:
    values = re.findall(rf"^{key}:[ \t]*(\S.*)$", message, re.MULTILINE | re.IGNORECASE)
    if not values:
        raise SetupError(f"{path}: the message has no `{key}:` trailer")
    return str(values[-1]).strip()
