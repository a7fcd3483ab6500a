"""Reads a log line by line, and lists everything in it that may have ended a process."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from trainmend.base.text import printable
from trainmend.diagnose import exits, facts, families, last_words, prefixes, recognition
from trainmend.diagnose.diagnosis import CONFIDENCES
from trainmend.diagnose.families import Role
from trainmend.diagnose.frames import is_library
from trainmend.diagnose.phrases import Phrase, letters
from trainmend.diagnose.progress import WENT_ON, Progress
from trainmend.diagnose.recognition import Fit
from trainmend.diagnose.sources import Source
from trainmend.diagnose.tracebacks import Raised, Tracebacks
from trainmend.diagnose.window import LogLine

# Of each role, so many of the first failures are kept, and so many of the last.
_KEPT = 256
_WRITERS, _LAST_LINES, _QUOTED, _LINE_BYTES = 4096, 200, 400, 2**15

_TORCH_RANK = re.compile(rb"\[rank\d+\]: ")
# torchrun's summary lists the ranks that followed, and then the one that failed first.
_SUMMARY = re.compile(
    r"\s*(?:(?P<others>(?:Other )?Failures:)|(?P<root>Root Cause)|(?P<end>={20})"
    r"|rank\s*: (?P<rank>\d{1,9}) \(local_rank: (?P<local>\d{1,9})\))"
)
# faulthandler prints each thread's stack, innermost frame first.
_DUMP = re.compile(r'\s*(?:(Current thread |Stack \(most)|(Thread 0x)|File "(.+)", line (\d+) in )')
# What `trainmend run` printed, from evidence that the rest of the log may lack.
_VERDICT = re.compile(
    rf" ?(?:trainmend: (?P<family>[a-z-]+) \((?P<confidence>{'|'.join(CONFIDENCES)})\)\s*$"
    r"|(?P<withdrawn>trainmend: the job is making progress again)"
    r"|  Shown by +rank (?P<rank>\d{1,9}): |  Where +(?P<where>.+))"
)
_XID = re.compile(r"NVRM: Xid \([^)]*\): (\d{1,4})")


@dataclass
class Failure:
    seen: LogLine
    fit: Fit
    role: Role
    steps: int
    """How far the job's progress had come."""
    time: float | None
    """By a stamp on its own lines."""
    near_time: float | None
    """By the next stamp, or else the last one before."""
    chain: list[Raised] = field(default_factory=list)
    message: str = ""
    where: str | None = None
    is_exit: bool = False
    local_rank: bool = False
    uncaught: bool = True
    """Whether it is known to have ended its process, whatever was printed later."""

    @property
    def family(self) -> str:
        return self.fit.rule.family

    def holds(self, seen: LogLine) -> bool:
        """Whether that line is part of this failure, or says the same as one that is."""
        chain, own = self.chain, self.seen
        first, last = (chain[0].first_line, chain[-1].last_line) if chain else (own.line, own.line)
        if seen.log == own.log and first <= seen.line <= last and seen.rank in (None, own.rank):
            return True
        texts = [own.text, *(text for link in chain for text in (*link.trace, link.text))]
        return letters(seen.text.encode()) in letters("".join(texts).encode())


@dataclass
class _Writer:
    """One process's share of the log."""

    tracebacks: Tracebacks
    rank: int | None = None
    announced: int | None = None
    follows: bool = False
    dump: Failure | None = None
    """The crash whose thread's stack is being printed."""
    verdict: Failure | None = None
    """The one whose rows are being printed."""
    last: Failure | None = None
    raised: Failure | None = None
    """What was true when the chain that is being read was raised."""


class FailureLog:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.progress = Progress()
        self.failures: list[Failure] = []
        """In order, once the log is closed."""
        self.last_words: Failure | None = None
        """What the end of the log shows, for want of an exception."""
        self._first: dict[Role, list[Failure]] = defaultdict(list)
        self._last: dict[Role, deque[Failure]] = defaultdict(lambda: deque(maxlen=_KEPT))
        self._writers: dict[bytes | int, _Writer] = {}
        self._printed: set[tuple[Phrase | None, int | None]] = set()
        self._global_ranks: dict[int, int] = {}
        self._recent: deque[LogLine] = deque(maxlen=_LAST_LINES)
        self._stamp: float | None = None
        self._unstamped: deque[Failure] = deque(maxlen=_KEPT)
        self._time: float | None = None

    def read(self, block: bytes, line: int, phrases: Iterable[Phrase]) -> None:
        """`phrases` are the printed ones that may be in it."""
        lower = block.lower()
        hits = sorted(
            (
                Fit(rule, rule.confidence, phrase, found.start())
                for phrase in phrases
                for found in phrase.pattern.finditer(lower)
                for rule in recognition.printed()[phrase]
            ),
            key=lambda fit: -fit.start,
        )
        end = 0
        for raw in block.splitlines(keepends=True):
            end += len(raw)
            fits = []
            while hits and hits[-1].start < end:
                fits.append(hits.pop())
            ends = raw if len(raw) < 2 * _LINE_BYTES else raw[:_LINE_BYTES] + raw[-_LINE_BYTES:]
            self._read_line(ends, line, recognition.best(fits) if fits else None)
            line += raw.endswith(b"\n")

    def skip(self, block: bytes) -> None:
        """For a block that holds nothing new."""
        self._close_writers()
        self._recent.clear()
        self.progress.skip(block)

    def close(self) -> None:
        cut = [w.tracebacks.unfinished for w in self._writers.values() if w.tracebacks.unfinished]
        self._close_writers()
        kept = (*self._first.values(), *self._last.values())
        self.failures = sorted((f for some in kept for f in some), key=lambda f: f.seen.line)
        for failure in self.failures:
            if failure.local_rank and failure.seen.rank in self._global_ranks:
                failure.seen = failure.seen.on_rank(self._global_ranks[failure.seen.rank])
                failure.local_rank = False
        if words := last_words.of(self._recent, self.progress, cut[0] if cut else None):
            seen, fit = words
            self.last_words = self._failure(None, seen, fit)
            self.last_words.message = seen.text
            self.last_words.where = cut[0].where if cut else None

    def _read_line(self, raw: bytes, line: int, printed: Fit | None) -> None:
        if (glued := _TORCH_RANK.search(raw)) and b"%|" in raw[: glued.start()]:
            raw = raw[glued.start() :]  # after another rank's progress bar
        label, rest = prefixes.split(raw)
        writer = self._writer(label)
        text = rest.decode(errors="replace").rstrip("\r\n")
        self._read_stamp(raw)
        self._read_summary(writer, text)
        if self._read_dump(writer, text):
            return

        is_code = writer.tracebacks.in_traceback and text.startswith("   ")
        rank = next((r for r in (writer.announced, writer.rank) if r is not None), None)
        if rank is None and b"ank" in raw:
            rank = prefixes.rank_of(raw)
        seen = LogLine(self.source.name, line, self.source.rank if rank is None else rank, text)
        if self._read_verdict(writer, seen):
            return
        ended = None if is_code else exits.parse(text[-2000:])
        if not (is_code or ended or printed) and self.progress.read(seen):
            writer.tracebacks.interrupt()
            self._recent.clear()

        raised = writer.tracebacks.read(text, line)
        if raised and len(writer.tracebacks.chain) == 1:
            writer.raised = self._failure(
                writer, seen, Fit.named(families.SCRIPT_ERROR, "", "likely")
            )
            writer.raised.uncaught = self.source.fatal or b"[rank" in label
        if printed and not raised and not is_code:
            self._add_printed(writer, seen, printed)
        elif ended:
            self._add_exit(writer, seen, ended)
        elif (xid := _XID.search(text)) and (found := facts.of_xid(int(xid[1]))):
            self._add_printed(writer, seen, Fit.named(found.family, "", found.confidence))
        if not raised and not is_code and len(text) < 2000:
            self._recent.append(seen)

    def _writer(self, label: bytes) -> _Writer:
        rank = prefixes.rank_of(label + b" ") if label else None
        key = label if rank is None else rank
        if key not in self._writers:
            if len(self._writers) >= _WRITERS:
                self._close_writers()
            self._writers[key] = _Writer(Tracebacks(partial(self._add_chain, key)), rank)
        return self._writers[key]

    def _close_writers(self) -> None:
        for writer in self._writers.values():
            writer.tracebacks.close()
        self._writers.clear()

    def _read_stamp(self, raw: bytes) -> None:
        self._time = prefixes.time_of(raw[:300].decode("latin-1"))
        if self._time is not None:
            self._stamp = self._time
            while self._unstamped:
                self._unstamped.pop().near_time = self._time

    def _read_summary(self, writer: _Writer, text: str) -> None:
        if not (part := _SUMMARY.match(text)):
            return
        writer.tracebacks.close()
        if part["rank"]:
            writer.announced = self._global_ranks[int(part["local"])] = int(part["rank"])
        else:
            writer.announced, writer.follows = None, bool(part["others"])

    def _read_dump(self, writer: _Writer, text: str) -> bool:
        if not (part := _DUMP.match(text)):
            return False
        current, other, path, number = part.groups()
        if current or other:
            writer.dump = writer.last if current else None
        elif writer.dump and not writer.dump.where and not is_library(path):
            writer.dump.where = printable(f"{path}:{number}")
        return True

    def _read_verdict(self, writer: _Writer, seen: LogLine) -> bool:
        if not (part := _VERDICT.match(seen.text)):
            return False
        if part["withdrawn"]:
            self.progress.steps += WENT_ON
        elif part["family"] in families.names():  # a case is known by its signature
            writer.tracebacks.close()
            fit = Fit.named(part["family"], "", part["confidence"])
            # The label of its line counts nodes, not ranks.
            writer.verdict = self._failure(writer, replace(seen, rank=None), fit)
            writer.verdict.uncaught = False  # the log may go on with the job's next attempt
            if fit.rule.family == "hang":  # it comes from the stacks, and is no mere time-out
                writer.verdict.role = Role.CAUSE
            self._keep(writer.verdict)
        elif part["family"] or not writer.verdict:
            writer.verdict = None
            return False
        elif part["rank"]:
            writer.verdict.seen = writer.verdict.seen.on_rank(int(part["rank"]))
        else:
            writer.verdict.where = _quoted(part["where"].strip())
        return True

    def _failure(self, writer: _Writer | None, seen: LogLine, fit: Fit) -> Failure:
        time = self._time if self.source.time is None else self.source.time
        role = Role.SUMMARY if writer and writer.follows else fit.rule.role
        quoted = LogLine(seen.log, seen.line, seen.rank, _quoted(seen.text))
        near_time = self._stamp if time is None else time
        failure = Failure(quoted, fit, role, self.progress.steps, time, near_time)
        if time is None:
            self._unstamped.append(failure)
        return failure

    def _keep(self, failure: Failure) -> None:
        first = self._first[failure.role]
        (first if len(first) < _KEPT else self._last[failure.role]).append(failure)

    def _add_printed(self, writer: _Writer, seen: LogLine, fit: Fit) -> None:
        if fit.phrase and (fit.phrase, seen.rank) in self._printed and fit.rule.role is Role.CAUSE:
            return  # a kernel prints its assertion once for each thread
        self._printed.add((fit.phrase, seen.rank))
        writer.last = failure = self._failure(writer, seen, fit)
        failure.uncaught = fit.rule.role is Role.CAUSE
        self._keep(failure)

    def _add_exit(self, writer: _Writer, seen: LogLine, ended: exits.Exit) -> None:
        if writer.follows:
            return
        fit = Fit.named(families.SCRIPT_ERROR, "silent", "possible")
        if ended.signal:
            fit = Fit.named(*facts.signal_family(ended.signal))
        if ended.rank is not None:
            seen = seen.on_rank(ended.rank)
        writer.last = failure = self._failure(writer, seen, fit)
        failure.is_exit, failure.local_rank = True, ended.local
        self._keep(failure)

    def _add_chain(self, key: bytes | int, chain: list[Raised]) -> None:
        failure = self._writers[key].raised
        if failure is None or chain[0].ignored:
            return
        link, failure.fit = recognition.of_chain(chain)
        rank = next((other.rank for other in chain if other.rank is not None), failure.seen.rank)
        text = " ".join(link.message[: 2 if link.message[0].endswith(":") else 1])
        failure.seen = LogLine(failure.seen.log, link.line, rank, _quoted(text))
        failure.role = max(failure.role, failure.fit.rule.role)
        failure.chain, failure.message = chain, link.text
        failure.where = next((other.where for other in (link, *chain) if other.where), None)
        self._keep(failure)


def _quoted(text: str) -> str:
    return printable(text[: 4 * _QUOTED])[:_QUOTED]
