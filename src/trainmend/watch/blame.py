"""Finds, among the processes that failed, the one that the others followed."""

from dataclasses import replace

from trainmend.diagnose import facts
from trainmend.watch import stacks
from trainmend.watch.failures import Failure, Kind
from trainmend.watch.records import Process

# A process that dies closes its sockets some time before it is seen to end.
_DYING_SECONDS = 5
# A process that says why it failed is believed before one that merely ended a moment earlier.
_HANDICAP_SECONDS = {Kind.SILENT: 1, Kind.STOPPED: 0.5}
_NOTICING_SECONDS = 60
_BLAMES_A_CHILD = (
    "BrokenProcessPool",
    "CalledProcessError",
    "ChildFailedError",
    "ProcessExitedException",
    "ProcessRaisedException",
)


def first(failures: list[Failure], processes: list[Process], status: int | None) -> Failure | None:
    """`status` is the job's, or None while it runs."""
    failures = [each for each in failures if not _was_survived(each, failures, processes, status)]
    failures = sorted(_without_messengers(failures), key=lambda failure: failure.time)
    if not failures:
        return None
    began = failures[0].time
    causes = [
        each
        for each in failures
        if each.kind is Kind.FAULT
        or (each.kind in (Kind.KILLED, Kind.SILENT) and each.time <= began + _DYING_SECONDS)
        or (each.kind is Kind.STOPPED and each is failures[0])
    ]
    if causes:
        return min(causes, key=lambda each: each.time + _HANDICAP_SECONDS.get(each.kind, 0))
    return _absent_rank(failures, processes) or failures[0]


def _was_survived(
    failure: Failure, failures: list[Failure], processes: list[Process], status: int | None
) -> bool:
    """The job went on after it: the launcher restarted its ranks, or a script its next command."""
    process = failure.process
    later = [each for each in processes if each.started_at > failure.time and not each.forked]
    if process.is_rank:
        return any(each.is_rank and each.rank == process.rank for each in later)
    if process.parent or not later:
        return False
    # A script may run a last step, and then exit with the status that it had put by.
    own = 1 if process.status is None and process.raised else process.status
    kept = own is not None and status in (own, 128 - own)
    return not kept or any(each.process in later for each in failures)


def _without_messengers(failures: list[Failure]) -> list[Failure]:
    """Of a parent and its child, only one is the cause."""
    of = {failure.process: failure for failure in failures}
    kept = dict(of)
    for child in sorted(failures, key=lambda failure: len(failure.process.ancestors)):
        process = child.process
        if process.is_rank:
            for launcher in process.ancestors:
                if launcher.rank is None and (
                    launcher not in of or of[launcher].time > child.time - 1
                ):
                    kept.pop(launcher, None)
        elif process.parent:
            parent = kept.get(process.parent)
            if parent and _explains(child, parent):
                where = child.diagnosis.where or parent.diagnosis.where
                kept[process] = replace(child, diagnosis=replace(child.diagnosis, where=where))
                del kept[process.parent]
            else:
                del kept[process]
    return list(kept.values())


def _explains(child: Failure, parent: Failure) -> bool:
    if child.time < parent.time - _NOTICING_SECONDS:
        return False
    if parent.diagnosis.family == "worker-died":  # which says enough, unless the worker knows more
        return child.kind is Kind.FAULT and (
            child.diagnosis.family == "host-oom" or child.diagnosis.where is not None
        )
    raised = parent.process.raised
    return parent.kind is Kind.SILENT or bool(raised and raised.kind in _BLAMES_A_CHILD)


def _absent_rank(failures: list[Failure], processes: list[Process]) -> Failure | None:
    """All that failed were waiting for a peer. It may be here, finished or busy with something."""
    waiter = failures[0]
    for process in processes:
        ended_at = process.ended_at or float("inf")
        # The status is lost if the launcher collects it first.
        left = process.status == 0 or (process.finalized and not process.raised)
        done = left and abs(ended_at - waiter.time) <= _DYING_SECONDS
        if process.is_rank and done and process.rank != waiter.process.rank:
            text = f"exited while rank {waiter.process.rank} still waited for it in a collective"
            where = waiter.diagnosis.where
            diagnosis = facts.of_family("rank-mismatch", text, rank=process.rank, where=where)
            # Without its status, it may as well have printed an error and called `sys.exit(1)`.
            kind = Kind.SILENT if process.status is None else Kind.FAULT
            return Failure(process, ended_at, kind, diagnosis)
    late = [
        each
        for each in failures
        if each.kind is Kind.STOPPED
        and each.process.is_rank
        and each.process.stack
        and not stacks.may_wait_for_peers(each.process.stack)
    ]
    # Another that gave up may have been stopped while `mp.spawn` was writing down its error.
    late = [each for each in late if stacks.in_users_code(each.process.stack)] or late
    if waiter.diagnosis.family != "collective-timeout" or len(late) != 1:
        return None
    rank, where = late[0].process.rank, late[0].diagnosis.where
    text = f"was elsewhere when rank {waiter.process.rank} gave up: {waiter.diagnosis.text}"
    diagnosis = replace(waiter.diagnosis, rank=rank, where=where, text=text)
    return Failure(late[0].process, waiter.time, Kind.FAULT, diagnosis)
