"""A thread's Python stack, innermost frame first."""

import linecache
import re
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from trainmend.diagnose.frames import is_library

_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_THREAD = re.compile(r"^(Current thread|Thread|Stack) .*most recent call first\):$", re.MULTILINE)
_COLLECTIVE_FILES = re.compile(
    r"torch/distributed/(?:distributed_c10d|_functional_collectives|utils|rendezvous)\.py$"
    r"|torch/nn/parallel/distributed\.py$|deepspeed/comm/|horovod/"
)
# For a native call, the only sign is the line that makes it.
_COLLECTIVE_CALL = re.compile(r"(?i)\b(?:barrier|all_?reduce|all_?gather\w*|bcast|broadcast)\(")
_WAITING_FILES = re.compile(r"torch/(?:autograd|cuda)/")
_WAITING_CALL = re.compile(r"\.(?:wait|item|cpu|tolist|synchronize|recv)\(")


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


Stack = tuple[Frame, ...]


def from_rows(rows: Iterable[tuple[str, int | None, str]]) -> Stack:
    return tuple(Frame(file, line or 0, function) for file, line, function in rows)


def from_dump(text: str) -> list[Stack]:
    """The threads in what faulthandler wrote, beginning with the one that got the signal."""
    _, *parts = _THREAD.split(text)
    threads = list(zip(parts[::2], parts[1::2], strict=True))
    # The main thread is printed last, and is the next best when a native thread crashes.
    threads.reverse()
    threads.sort(key=lambda thread: thread[0] == "Thread")
    return [
        tuple(
            Frame(_unescape(file), int(line), _unescape(function))
            for file, line, function in _DUMPED_FRAME.findall(body)
        )
        for _, body in threads
    ]


def users_frames(stack: Stack) -> Stack:
    return tuple(frame for frame in stack if not is_library(frame.file))


def users_line(*stacks: Stack) -> str | None:
    return next((frame.place for stack in stacks for frame in users_frames(stack)), None)


def in_users_code(stack: Stack) -> bool:
    """The frames that a forked process has from its parent do not count."""
    own = takewhile(lambda frame: not frame.file.endswith("multiprocessing/process.py"), stack)
    return bool(users_frames(tuple(own)))


def in_collective(stack: Stack) -> bool:
    return _stands_at(stack, _COLLECTIVE_FILES, _COLLECTIVE_CALL)


def may_wait_for_peers(stack: Stack) -> bool:
    """NCCL's calls return at once, so a rank waits wherever it next needs the GPU."""
    return in_collective(stack) or _stands_at(stack, _WAITING_FILES, _WAITING_CALL)


def _stands_at(stack: Stack, files: re.Pattern[str], calls: re.Pattern[str]) -> bool:
    return any(
        files.search(frame.file) or calls.search(linecache.getline(frame.file, frame.line))
        for frame in stack[:1]
    )


def _unescape(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        return chr(min(int(escape[0][2:], 16), 0x10FFFF))

    return re.sub(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})", character, text)
