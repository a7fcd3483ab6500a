"""A distribution's RECORD: the hash and size of each file, by which installers uninstall it."""

import base64
import csv
import hashlib
import io
from pathlib import Path

from trainmend.errors import SetupError

Entry = tuple[str, str]
UNHASHED: Entry = ("", "")


def entry(data: bytes) -> Entry:
    return f"sha256={_encode(hashlib.sha256(data).digest())}", str(len(data))


def matches(recorded: Entry, path: Path) -> bool:
    """False if the file is missing, or is not the one recorded."""
    algorithm, _, expected = recorded[0].partition("=")
    if not path.is_file():
        return False
    if algorithm not in hashlib.algorithms_guaranteed or algorithm.startswith("shake"):
        return True
    digest = hashlib.new(algorithm, path.read_bytes()).digest()
    # Some build tools write hex, or leave the padding on.
    return expected.rstrip("=") in (_encode(digest), digest.hex())


def read(path: Path) -> dict[str, Entry]:
    text = path.read_bytes().decode("utf-8-sig", errors="surrogateescape")
    try:
        rows = [[*row, "", ""] for row in csv.reader(io.StringIO(text, newline="")) if row]
    except csv.Error as error:
        raise SetupError(f"{path}: {error}") from None
    return {row[0]: (row[1], row[2]) for row in rows}


def render(entries: dict[str, Entry]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows((name, *row) for name, row in entries.items())
    return text.getvalue().encode(errors="surrogateescape")


def _encode(digest: bytes) -> str:
    return base64.urlsafe_b64encode(digest).rstrip(b"=").decode()
