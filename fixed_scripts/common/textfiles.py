"""Text as people save it: UTF-8, or whatever a byte-order mark says."""

import codecs
import re
from collections.abc import Callable
from pathlib import Path

from fixed_scripts.common.errors import InputError

MAX_BYTES = 256 * 2**20

_FENCE = re.compile(r"```\w*\s*")


def encoding(start: bytes) -> str:
    """The codec for a file that starts so. It leaves the mark out of the text."""
    # UTF-32's mark begins with UTF-16's.
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def read(path: Path, detect: Callable[[bytes], str] = encoding) -> str:
    """The whole file, with every line end as a newline."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_BYTES >> 20} MiB")
        data = path.read_bytes()
        text = data.decode(detect(data))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def is_fence(line: str) -> bool:
    """Of the Markdown block that a file was pasted with."""
    return bool(_FENCE.fullmatch(line))
