"""Text files as people save them, read a bounded piece at a time."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from fixed_scripts.common import textfiles
from fixed_scripts.common.errors import InputError

CHUNK = 2**16

_COMPRESSED: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
_NOT_TEXT = {
    b"PK\3\4": "a zip archive or a spreadsheet; unpack it, or save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
}


class Chunk(NamedTuple):
    """A line, or a part of a long one. Every line's last chunk ends with a newline."""

    line: int
    text: str


def chunks(path: Path) -> Iterator[Chunk]:
    line, ended = 1, True
    try:
        with ExitStack() as stack:
            file = _open(path, stack)
            while text := file.readline(CHUNK):
                _check_characters(text, path, line)
                # Files that were joined with cat have byte-order marks in the middle too.
                yield Chunk(line, text.replace("\ufeff", ""))
                ended = text.endswith("\n")
                line += ended
    except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error, UnicodeError) as error:
        raise InputError(f"{path}: damaged or cut short near line {line}: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None
    if not ended:
        yield Chunk(line, "\n")


def lines(path: Path, *, longest: int) -> Iterator[str]:
    whole = ""
    for line, text in chunks(path):
        whole += text
        if len(whole) > longest:
            raise InputError(
                f"{path}, line {line}: longer than the limit of {longest:,} characters"
            )
        if whole.endswith("\n"):
            yield whole
            whole = ""


def _open(path: Path, stack: ExitStack) -> io.TextIOWrapper:
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: not a regular file; a resumed run has to find it again")
    raw: Any = stack.enter_context(path.open("rb"))
    if decompress := _by_start(raw, _COMPRESSED):
        raw = stack.enter_context(decompress(raw))
    if problem := _by_start(raw, _NOT_TEXT):
        raise InputError(f"{path}: this is {problem}")
    encoding = textfiles.encoding(_start_of(raw))
    # Escaped, so that the error can give the line of a bad byte.
    return stack.enter_context(io.TextIOWrapper(raw, encoding, errors="surrogateescape"))


def _start_of(file: Any) -> bytes:
    start: bytes = file.read(32)
    file.seek(0)
    return start


def _by_start(file: Any, table: dict[bytes, Any]) -> Any:
    start = _start_of(file)
    return next((value for magic, value in table.items() if start.startswith(magic)), None)


def _check_characters(text: str, path: Path, line: int) -> None:
    if "\0" in text:
        raise InputError(
            f"{path}, line {line}: a NUL byte, as in a binary file, a tar archive or UTF-16 "
            "without a byte-order mark; save it as UTF-8 text"
        )
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from None
