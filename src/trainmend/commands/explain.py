"""Name the case that a crash log shows, its real cause, and what to run next."""

import argparse
import json
import shutil
import sys
import textwrap
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainmend import progress
from trainmend.errors import SetupError
from trainmend.explaining import logs, signatures
from trainmend.explaining.diagnosis import Diagnosis, Match, diagnose
from trainmend.explaining.scan import Scan
from trainmend.explaining.window import Sighting, printable
from trainmend.project import Project

FORMAT = 1
_LABEL_WIDTH = 12
_FOLLOW_ON_SHOWN = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "logs", nargs="+", metavar="LOG", help="a log, one for each rank of a run, or - for stdin"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the text")


def run(args: argparse.Namespace) -> int:
    known = signatures.load(Project.find().root / "bench")
    scan = Scan(known)
    for name in args.logs:
        if name != "-" and Path(name).is_dir():
            raise SetupError(f"{name} is a folder; name the logs in it")
        if name == "-" and sys.stdin is None:
            raise SetupError("stdin is closed")
        with nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as file:
            scan.read(name, logs.read(file, name, progress.say))

    diagnosis = diagnose(known, scan)
    if args.json:
        print(json.dumps(_to_json(diagnosis), indent=1))
    elif scan.empty:
        print("The log is empty. Errors go to stderr, so capture it too: COMMAND > LOG 2>&1")
    else:
        print(*_describe(diagnosis, name_logs=len(args.logs) > 1), sep="\n")
    return 0 if diagnosis.matches else 1


def _to_json(diagnosis: Diagnosis) -> dict[str, Any]:
    def entry(match: Match) -> dict[str, Any]:
        rule = match.rule
        return {
            **({"case": rule.case, "confidence": rule.confidence} if rule.case else {}),
            **asdict(match.shown_by),
            "evidence": [asdict(sighting) for sighting in match.evidence],
            "cause": rule.cause,
            "next": match.commands,
            "advice": rule.advice,
        }

    return {
        "format": FORMAT,
        "matches": [entry(match) for match in diagnosis.matches],
        "generic": diagnosis.generic and entry(diagnosis.generic),
        "first_error": diagnosis.first_error and asdict(diagnosis.first_error),
        "follow_on": [asdict(sighting) for sighting in diagnosis.follow_on],
    }


def _describe(diagnosis: Diagnosis, *, name_logs: bool) -> Iterator[str]:
    width = min(max(shutil.get_terminal_size((100, 0)).columns, 40), 100)

    def row(label: str, text: str) -> str:
        return f"  {label:<{_LABEL_WIDTH}}{text}"

    def prose(label: str, text: str) -> list[str]:
        indents = row(label, ""), row("", "")
        return textwrap.wrap(
            text,
            width,
            initial_indent=indents[0],
            subsequent_indent=indents[1],
            break_on_hyphens=False,
        )

    def quote(label: str, *sightings: Sighting) -> Iterator[str]:
        for index, seen in enumerate(sightings):
            log = f"{printable(seen.log)}, " * name_logs
            rank = f", rank {seen.rank}" * (seen.rank is not None)
            yield row("" if index else label, f"{log}line {seen.line}{rank}: {seen.text}")

    def section(match: Match) -> Iterator[str]:
        yield from quote("Shown by", match.shown_by)
        yield from quote("Evidence", *match.evidence)
        yield from prose("Cause", match.rule.cause)
        for index, command in enumerate(match.commands):
            yield row("" if index else "Next", command)  # never wrapped, so that it can be pasted
        yield from prose("", match.rule.advice)

    for index, match in enumerate(diagnosis.matches):
        yield "\nAlso in this log: " * bool(index) + f"{match.rule.case} ({match.rule.confidence})"
        yield from section(match)
    if not diagnosis.matches:
        yield "No case matches this log."
    if diagnosis.generic:
        yield from section(diagnosis.generic)
    if diagnosis.first_error:
        if diagnosis.matches or diagnosis.generic:
            yield "\nAnother error comes earlier. If it ended a rank, start there."
        yield from quote("First error", diagnosis.first_error)
    if diagnosis.follow_on:
        if diagnosis.matches or diagnosis.generic or diagnosis.first_error:
            yield "\nThese only follow from a rank that died or stalled."
        else:
            yield "\nThese only say that some rank died or stalled. Give the logs of all ranks."
        yield from quote("Follow-on", *diagnosis.follow_on[:_FOLLOW_ON_SHOWN])
