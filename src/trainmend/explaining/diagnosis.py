"""Decides, from what a scan has seen, which cases a log shows and which came first."""

import shlex
from dataclasses import dataclass

from trainmend.explaining.scan import Scan
from trainmend.explaining.signatures import CONFIDENCES, Rule, Sign, Signatures
from trainmend.explaining.window import Sighting


@dataclass(frozen=True)
class Match:
    rule: Rule
    shown_by: Sighting
    evidence: tuple[Sighting, ...]

    @property
    def commands(self) -> list[str]:
        log = self.shown_by.log
        word = "LOG" if log == "-" else shlex.quote("./" * log.startswith("-") + log)
        return [command.replace("{log}", word) for command in self.rule.commands]


@dataclass(frozen=True)
class Diagnosis:
    matches: tuple[Match, ...]
    """One for each case, best first."""
    generic: Match | None
    """Where no case matches: a message that has many causes."""
    first_error: Sighting | None
    """An exception before all of those, which no signature accounts for."""
    follow_on: tuple[Sighting, ...]


def diagnose(signatures: Signatures, scan: Scan) -> Diagnosis:
    holding = [match for rule in signatures.rules if (match := _match(rule, scan))]
    best: dict[str, Match] = {}
    for match in sorted(
        (match for match in holding if match.rule.case),
        key=lambda match: CONFIDENCES.index(match.rule.confidence),
    ):
        best.setdefault(match.rule.case, match)
    # The earliest fault brings on the later ones, but a guess does not outrank a finding.
    matches = sorted(
        best.values(), key=lambda m: (m.rule.confidence == "possible", scan.place(m.shown_by))
    )
    generic = None if matches else min(holding, key=lambda m: scan.place(m.shown_by), default=None)

    first_error = scan.first_error
    explained = [match for match in holding if match.rule.case or match is generic]
    if first_error and any(scan.place(m.shown_by) <= scan.place(first_error) for m in explained):
        first_error = None
    follow_on = {
        sighting.text: sighting
        for phrase in signatures.follow_on
        for sighting in scan.found.get(Sign((phrase,)), ())
    }
    for match in matches:
        follow_on.pop(match.shown_by.text, None)
    return Diagnosis(
        tuple(matches), generic, first_error, tuple(sorted(follow_on.values(), key=scan.place))
    )


def _match(rule: Rule, scan: Scan) -> Match | None:
    needed = [rule.sign, *map(Sign, rule.anywhere)]
    if not all(sign in scan.found for sign in needed):
        return None
    if any(Sign(clue) in scan.found for clue in rule.unless):
        return None
    if rule.only_error and scan.first_error:
        return None
    shown_by, *others = (sighting for sign in needed for sighting in scan.found[sign])
    evidence = {scan.place(sighting): sighting for sighting in others}
    evidence.pop(scan.place(shown_by), None)
    return Match(rule, shown_by, tuple(evidence[place] for place in sorted(evidence)))
