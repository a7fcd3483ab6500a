"""Reads a package's patches, which are in `git format-patch` form."""

import email
import email.policy
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from trainmend import files
from trainmend.errors import SetupError

_FILE_HEADER = re.compile(rb"^diff --git a/\S+ b/(\S+)\n(new file mode)?", re.MULTILINE)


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
    data = data.lstrip(b" \t\r\n")
    # Only a file converted as a whole: a CR in a hunk alone belongs to upstream's line.
    if data.partition(b"\n")[0].endswith(b"\r"):
        data = data.replace(b"\r\n", b"\n")
    data = data.rstrip(b"\n") + b"\n"

    headers = list(_FILE_HEADER.finditer(data))
    if not headers:
        raise SetupError(f"{path}: holds no diff; expected the output of `git format-patch`")
    touched = {match[1].decode(errors="replace"): bool(match[2]) for match in headers}
    for name in touched:
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise SetupError(f"{path}: changes {name}, which is outside the package")

    message = data[: headers[0].start()].decode(errors="replace")
    subject = email.message_from_string(message, policy=email.policy.default)["Subject"]
    if not subject:
        raise SetupError(f"{path}: has no `Subject:` header")
    return Patch(
        path=path,
        data=data,
        subject=re.sub(r"^\[PATCH[^]]*\]\s*", "", str(subject)),
        case=_trailer(path, message, "Case"),
        upstream_status=_trailer(path, message, "Upstream-Status"),
        touched=tuple(touched),
        added=tuple(name for name, is_new in touched.items() if is_new),
    )


def _trailer(path: Path, message: str, key: str) -> str:
    values = re.findall(rf"^{key}:[ \t]*(\S.*)$", message, re.MULTILINE | re.IGNORECASE)
    if not values:
        raise SetupError(f"{path}: the message has no `{key}:` trailer")
    return str(values[-1]).strip()
