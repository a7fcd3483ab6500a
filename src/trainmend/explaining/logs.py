"""Streams a log, however it was saved, as blocks of plain UTF-8 that keep its line numbers."""

import codecs
import html
import importlib
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from typing import IO

from trainmend.errors import SetupError

BLOCK_BYTES = 2**20

# By name, since a Python can be built without the last two.
_COMPRESSIONS = {rb"\x1f\x8b": "gzip", rb"BZh\d1AY": "bz2", rb"\xfd7zXZ": "lzma"}
_UNREADABLE = {b"PK\x03\x04": "a zip archive", b"\x28\xb5\x2f\xfd": "compressed with zstd"}

_ESCAPE_CODE = re.compile(rb"\x1b(?:\[[0-?]*+[@-~]|\][^\x07\x1b\n]*+(?:\x07|\x1b\\)|\(B)")
_COMMON_CODES = 6
# What syslog, a repr or a paste leaves of a colour code.
_SPELLED_ESCAPES = (rb"\x1b[", rb"\u001b[", rb"\033[", b"#033[", b"^[[")
_COLOUR_REMAINS = re.compile(rb"\[\d[\d;]*+m")
_HTML_ENTITY = re.compile(rb"&(?:lt|gt|amp|quot|apos|nbsp|#3[49]|#x2[27Ff]|#x60);")

_JSON = re.compile(rb'\s*(?:\[\s*)?\{\s*"')
# A line break within a string becomes CR, which parts lines without being counted as one.
_JSON_ESCAPES = {rb"\n": b"\r", rb"\r": b"\r", rb"\t": b" ", rb"\"": b'"', rb"\u001b": b"\x1b"}
_JSON_CODE_POINT = re.compile(rb"\\u[0-9a-fA-F]{4}")
_STRING = rb'"(?:[^"\\]++|\\.?)*+(?:"|\Z)'
_CELL_SOURCE = re.compile(rb'"source":\s*+(?:%s|\[(?:[\s,]++|%s)*+\]?|\Z)' % (_STRING, _STRING))


def read(file: IO[bytes], name: str, warn: Callable[[str], None]) -> Iterator[bytes]:
    """A block ends with a line, unless that line is longer than a block."""
    head, blocks = _peek(_whole_lines(_as_utf8(_decompressed(file, name, warn))))
    if _JSON.match(head):
        if re.search(rb'"(?:cells|nbformat)":', head):
            blocks = _without_cell_sources(blocks)
        blocks = map(_unescaped, blocks)
    return map(_without_markup, blocks)


class _Rejoined(io.RawIOBase):
    """A stream with its first bytes put back: a pipe cannot seek."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def read(self, size: int = -1) -> bytes:
        return self._head.read(size) or self._rest.read(size)


def _peek(blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    head = next(blocks, b"")
    return head, chain([head], blocks)


def _decompressed(file: IO[bytes], name: str, warn: Callable[[str], None]) -> Iterator[bytes]:
    head = file.read(max(BLOCK_BYTES, 16))
    for magic, what in _UNREADABLE.items():
        if head.startswith(magic):
            raise SetupError(f"{name} is {what}; unpack it, or pipe it to `trainmend explain -`")
    kind = next((kind for magic, kind in _COMPRESSIONS.items() if re.match(magic, head)), None)
    if kind is None:
        yield from chain([head], iter(lambda: file.read(BLOCK_BYTES), b""))
        return
    try:
        module = importlib.import_module(kind)
    except ImportError:
        raise SetupError(f"{name} needs the {kind} module, which this Python lacks") from None

    pending, total = bytearray(), 0
    try:
        with module.open(_Rejoined(head, file)) as stream:
            while data := stream.read1(BLOCK_BYTES):  # `read` would lose what precedes damage
                pending += data
                total += len(data)
                if len(pending) >= BLOCK_BYTES:
                    yield bytes(pending)
                    pending.clear()
    except (EOFError, OSError, zlib.error, getattr(module, "LZMAError", OSError)) as error:
        if not total:
            raise SetupError(f"{name}: cannot be decompressed: {error}") from None
        warn(f"{name} is cut short or damaged; only its first {total:,} bytes were read")
    yield bytes(pending)


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    head, blocks = _peek(blocks)
    if head.startswith(b"ustar", 257):
        raise SetupError("that is a tar archive; unpack it, and name the logs in it")
    # A hole of NULs, as log rotation leaves, says nothing of the encoding.
    encoding = "utf-8" if head.startswith(bytes(4)) else json.detect_encoding(head)
    if encoding.startswith("utf-8") or _is_stray_nul(head):
        blocks = (block.removeprefix(codecs.BOM_UTF8) for block in blocks)
    else:
        blocks = (text.encode() for text in codecs.iterdecode(blocks, encoding, "replace"))
    # This also makes the ASCII of UTF-16 readable where it was appended to a UTF-8 file.
    return (block.replace(b"\0", b"") for block in blocks)


def _is_stray_nul(head: bytes) -> bool:
    sample = head[:4096]
    return 0 in sample[:2] and sample.count(0) < len(sample) // 4


def _whole_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    rest = b""
    for block in blocks:
        block = rest + block
        end = block.rfind(b"\n") + 1 or block.rfind(b"\r") + 1
        if len(block) - end > BLOCK_BYTES:
            end = len(block)
        if end:
            yield block[:end]
        rest = block[end:]
    yield rest


def _without_cell_sources(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """A notebook's code and prose may quote an error that never happened."""
    unfinished = b""

    def blank(source: re.Match[bytes]) -> bytes:
        nonlocal unfinished
        if source.end() == len(source.string) and len(source[0]) < 2**20:
            unfinished = source[0]
            return b""
        return b"\n" * source[0].count(b"\n")

    for block in blocks:
        block, unfinished = unfinished + block, b""
        yield _CELL_SOURCE.sub(blank, block)


def _unescaped(block: bytes) -> bytes:
    block = block.replace(b"\\\\", b"\0")
    for escape, plain in _JSON_ESCAPES.items():
        if b"\\" in block:  # much faster than a search for two bytes
            block = block.replace(escape, plain)
    if b"\\" in block:
        block = _JSON_CODE_POINT.sub(_code_point, block)
    return block.replace(b"\0", b"\\")


def _code_point(escape: re.Match[bytes]) -> bytes:
    return chr(int(escape[0][2:], 16)).replace("\n", "\r").encode(errors="replace")


def _without_markup(block: bytes) -> bytes:
    for _ in range(_COMMON_CODES):  # a log has few distinct codes, and this outruns the regex
        if b"\x1b" in block and (code := _ESCAPE_CODE.search(block)):
            block = block.replace(code[0], b"")
    if b"\x1b" in block:
        block = _ESCAPE_CODE.sub(b"", block)
    if b"[" in block and _COLOUR_REMAINS.search(block):
        for spelled in _SPELLED_ESCAPES:
            block = block.replace(spelled, b"[")
        block = _COLOUR_REMAINS.sub(b"", block)
    if b"&" in block:
        block = _HTML_ENTITY.sub(lambda entity: html.unescape(entity[0].decode()).encode(), block)
    return block
