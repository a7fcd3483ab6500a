"""One verdict, from the processes' evidence, the job's output and the signals that it was sent."""

import signal
import time
from dataclasses import dataclass, replace

from trainmend.base import foreground
from trainmend.diagnose import facts, families
from trainmend.diagnose.diagnosis import Diagnosis
from trainmend.diagnose.explanation import explain
from trainmend.diagnose.sources import Source
from trainmend.watch import blame, failures
from trainmend.watch.failures import Failure, Kind
from trainmend.watch.oom import OomKills
from trainmend.watch.records import Process

_SHELLS_SIGNAL_BASE = 128
# The job's processes get a group's signal a moment before we have noted it.
_SIGNAL_SECONDS = 1
_VAGUE = ("native-crash", "script-error", "terminated")


@dataclass(frozen=True)
class Verdict:
    diagnosis: Diagnosis
    failed_at: float
    follow_on: bool = False
    """This node only saw the failure of another."""
    kernel: str | None = None


@dataclass(frozen=True)
class Evidence:
    processes: list[Process]
    output: str
    oom: OomKills
    status: int | None
    """None while the job still runs."""
    signals: list[tuple[float, int]]


def judge(evidence: Evidence, hang: Verdict | None) -> Verdict:
    """For a job that has failed, or that hangs."""
    found = (failures.of_process(process, evidence.oom) for process in evidence.processes)
    failed = [failure for failure in found if failure]
    culprit = blame.first(failed, evidence.processes, evidence.status)
    told = [
        (when, number)
        for when, number in evidence.signals
        if number in foreground.STOPPING or number == _signal_of(evidence.status)
    ]
    ending = min(hang.failed_at if hang else float("inf"), told[0][0] if told else float("inf"))
    if culprit and _stands(culprit, hang, ending):
        return _with_output(culprit, failed, evidence)
    if hang:
        return hang
    if told:
        ranks = sum(process.is_rank for process in evidence.processes)
        where = next((each.diagnosis.where for each in failed if each.diagnosis.where), None)
        rank = culprit.process.rank if culprit and ranks == 1 else None
        return Verdict(facts.of_signal(told[0][1], rank=rank, where=where), told[0][0])
    return _with_output(culprit, failed, evidence) if culprit else _from_outside(evidence)


def _stands(culprit: Failure, hang: Verdict | None, ending: float) -> bool:
    """Whether it is more than the way in which a hang or a signal ended the job."""
    if hang and not (culprit.process.is_rank or culprit.time > hang.failed_at):
        return False
    if culprit.time < ending - _SIGNAL_SECONDS:
        return not (hang and culprit.kind is Kind.FOLLOWS)
    in_the_wake = ("worker-died", "collective-timeout", "rank-mismatch", "network")
    aborted = hang is not None and culprit.signal == signal.SIGABRT  # by NCCL's watchdog
    return (
        culprit.kind is Kind.FAULT and not aborted and culprit.diagnosis.family not in in_the_wake
    )


def _with_output(culprit: Failure, failed: list[Failure], evidence: Evidence) -> Verdict:
    """Native code tells its reasons on stderr, and a script may print an error and then exit."""
    own = culprit.diagnosis
    unchanged = Verdict(own, culprit.time, culprit.kind is Kind.FOLLOWS)
    if culprit.kind is Kind.STOPPED or culprit.signal == signal.SIGKILL:
        return unchanged
    found = explain([*failures.source(culprit.process), Source("output", evidence.output)])
    if not found.diagnosis:
        return unchanged
    seen = failures.checked_against(evidence.oom, found.diagnosis, culprit.time)
    if culprit.kind is Kind.FOLLOWS and seen.rank not in (
        None,
        *(p.rank for p in evidence.processes),
    ):
        return Verdict(seen, culprit.time, found.only_follows)  # a rank that has no agent
    others_words = found.only_follows and any(each.kind is Kind.FOLLOWS for each in failed)
    if not _knows_more(seen, culprit) or (culprit.kind is Kind.SILENT and others_words):
        return unchanged
    rank = seen.rank if own.rank is None else own.rank
    where = (seen.where or own.where) if culprit.kind is Kind.SILENT else (own.where or seen.where)
    diagnosis = replace(seen, rank=rank, where=where)
    return Verdict(diagnosis, culprit.time, found.only_follows)


def _knows_more(seen: Diagnosis, culprit: Failure) -> bool:
    """The output also holds the other ranks' errors, and those that the job survived."""
    own, is_case = culprit.diagnosis, seen.family not in families.names()
    if culprit.signal == signal.SIGABRT and seen.family == "collective-timeout":
        return True  # NCCL's watchdog aborts each rank that waits, in any order
    if None not in (seen.rank, own.rank) and seen.rank != own.rank:
        return False
    if culprit.kind is Kind.SILENT:
        return seen.where is not None or seen.family != "script-error"
    if culprit.signal:
        return is_case or (culprit.signal == signal.SIGABRT and seen.family not in _VAGUE)
    unsure = own.family == "kernel-fault" or own.confidence == "possible"
    same_event = culprit.process.raised is not None and seen.where in (None, own.where)
    return same_event and (is_case or (unsure and seen.family not in _VAGUE))


def _from_outside(evidence: Evidence) -> Verdict:
    """No Python process knows why: the job is not Python, or has shut the agent out."""
    now, number = time.time(), _signal_of(evidence.status)
    found = explain([Source("output", evidence.output)])
    if found.diagnosis and number != signal.SIGKILL and not (number and found.only_follows):
        seen = failures.checked_against(evidence.oom, found.diagnosis, now)
        return Verdict(seen, now, found.only_follows)
    if number:
        return Verdict(failures.of_signal(number, now, evidence.oom), now)
    return Verdict(facts.of_exit(evidence.status or 0), now)


def _signal_of(status: int | None) -> int | None:
    if status and status < 0:
        return -status
    number = (status or 0) - _SHELLS_SIGNAL_BASE
    return number if 0 < number < signal.SIGRTMIN else None
