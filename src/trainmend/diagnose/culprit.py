"""Picks, of all the failures in a job's logs, the one that brought on the others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainmend.diagnose import exits, families
from trainmend.diagnose.diagnosis import CONFIDENCES, at_most
from trainmend.diagnose.failures import Failure, FailureLog
from trainmend.diagnose.families import Role
from trainmend.diagnose.progress import WENT_ON

# What a process that has already failed goes on to print.
_WHILE_DYING = (families.SCRIPT_ERROR, "native-crash", "terminated")


@dataclass(frozen=True)
class Culprit:
    first: Failure
    others: tuple[Failure, ...]
    """What tells more of the same failure, such as the traceback after a kernel's assertion."""
    confidence: str
    rank: int | None
    where: str | None

    @property
    def only_follows(self) -> bool:
        return self.first.role >= Role.TIMEOUT


def find(logs: Sequence[FailureLog]) -> Culprit | None:
    """`logs` must be in an order that does not depend on how they were given."""
    fatal = [_fatal(log) for log in logs]
    everything = [failure for failures in fatal for failure in failures]
    firsts = [_earliest(failures, within_log=True) for failures in fatal if failures]
    first = _earliest(firsts, within_log=False) if firsts else None
    if first is None or first.fit.rule.kind in ("silent", "sigabrt", "sigint"):
        words = (log.last_words for log in logs if log.last_words)
        first = next((w for w in words if not first or w.family != families.SCRIPT_ERROR), first)
    if first is None:
        return None

    hints = [
        failure
        for log in logs
        for failure in log.failures
        if failure.role is Role.HINT and log.progress.steps - failure.steps < WENT_ON
    ]
    story = _told_best(first, everything, hints)
    told, confidence = story[0], story[0].fit.confidence
    if any(f.role is first.role and f.family != first.family for f in firsts):
        confidence = at_most("likely", confidence)
    # A rank that only waited, or lost its peer, is not the one to look at.
    ranks = [] if first.role in (Role.TIMEOUT, Role.PEER) else [f.seen.rank for f in story]
    if first.role <= Role.SYMPTOM:
        ranks += [f.seen.rank for f in everything if f.is_exit and f.seen.log == first.seen.log]
    return Culprit(
        told,
        tuple(story[1:]),
        confidence,
        rank=next((rank for rank in ranks if rank is not None), None),
        where=next((failure.where for failure in story if failure.where), None),
    )


def _fatal(log: FailureLog) -> list[Failure]:
    """Those that the job did not outlive, each in the role that the earlier ones leave it."""

    def outlived(failure: Failure) -> bool:
        start = failure.chain[0] if failure.chain else None
        needed = 1 if start and start.warned and not start.from_top else WENT_ON
        return not failure.uncaught and log.progress.steps - failure.steps >= needed

    failures = [failure for failure in log.failures if failure.role is not Role.HINT]
    roles = [failure.role for failure in failures if not outlived(failure)]
    # The other ranks may go on for a while after one has died.
    died_earlier = bool(roles) and min(roles) >= Role.TIMEOUT
    fatal: list[Failure] = []
    for failure in failures:
        if not outlived(failure) or (died_earlier and any(r.from_top for r in failure.chain)):
            fatal.append(replace(failure, role=_role_after(fatal, failure)))
    return fatal


def _role_after(earlier: list[Failure], failure: Failure) -> Role:
    """What comes of an earlier failure cannot outrank it."""
    rank, kind = failure.seen.rank, failure.fit.rule.kind
    unplaced = rank is None or failure.local_rank
    own = [other for other in earlier if unplaced or other.seen.rank in (None, rank)]
    if kind == "sigabrt" or (kind == "silent" and failure.is_exit):
        # It tells only of a rank that has not said why. NCCL's watchdog aborts every rank.
        told = any(other.role < Role.SUMMARY for other in own)
        told |= kind == "sigabrt" and any(other.role is Role.TIMEOUT for other in earlier)
        return Role.SUMMARY if told or (kind == "silent" and rank is None) else Role.SYMPTOM

    if failure.is_exit and rank is None and any(other.is_exit for other in earlier):
        return Role.SUMMARY  # the launcher ends what is left, or itself
    # A launcher also raises an exception that only names the signal which stopped it.
    stopped = failure.is_exit or failure.family == "terminated" or exits.parse(failure.seen.text)
    for other in earlier:
        if other.role is Role.TIMEOUT and (
            stopped or (rank is not None and other.seen.rank == rank)
        ):
            return max(failure.role, Role.TIMEOUT)
    if failure.family in _WHILE_DYING and any(f.role is Role.SYMPTOM and f.chain for f in own):
        return max(failure.role, Role.SYMPTOM)
    return failure.role


def _earliest(failures: list[Failure], *, within_log: bool) -> Failure:
    role = min(failure.role for failure in failures)
    rivals = [failure for failure in failures if failure.role is role]
    # torchrun gives a rank's time in a file of its own.
    of_rank = {f.seen.rank: f.near_time for f in rivals if f.near_time} | {None: None}
    times = [f.time if within_log else f.near_time or of_rank.get(f.seen.rank) for f in rivals]
    if None not in times:
        return min(zip(times, rivals, strict=True), key=lambda pair: pair[0] or 0)[1]
    if within_log:
        return rivals[0]
    # When one node fails, the scheduler stops the others.
    return min(rivals, key=lambda failure: failure.family == "terminated")


def _told_best(first: Failure, everything: list[Failure], hints: list[Failure]) -> list[Failure]:
    """The failures that tell of the same event as `first`, the most telling one first."""
    near = [f for f in everything if f.role <= max(first.role, Role.SYMPTOM) and f is not first]
    assertions = [f for f in (first, *near) if not f.chain and "Assertion" in f.seen.text]
    if assertions and (first.family == "kernel-fault" or first is assertions[0]):
        raised = [f for f in (first, *near) if f.chain and f.family == "kernel-fault"]
        return [assertions[0], *raised[:1]]
    same = [
        failure
        for failure in near
        if failure.family == first.family != families.SCRIPT_ERROR
        and (None in (first.seen.rank, failure.seen.rank) or failure.seen.rank == first.seen.rank)
    ]
    story = sorted([first, *same], key=lambda f: CONFIDENCES.index(f.fit.confidence))
    if hints and story[0].fit.confidence == "possible" and first.role is not Role.CAUSE:
        story.insert(0, replace(hints[-1], role=Role.SYMPTOM))
    return story
