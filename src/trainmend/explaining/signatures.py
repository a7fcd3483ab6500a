"""A case's `signatures.toml`: the clues that its fault leaves in a log, and what they add up to."""

from dataclasses import dataclass
from pathlib import Path

from trainmend.errors import SetupError, did_you_mean
from trainmend.explaining.phrases import Phrase
from trainmend.settings import Settings

CONFIDENCES = ("certain", "likely", "possible")

Clue = tuple[Phrase, ...]
"""Other wordings of one thing: any of them will do."""


@dataclass(frozen=True)
class Sign:
    """A line that shows a fault."""

    shows: Clue
    near: tuple[Clue, ...] = ()
    not_on_line: tuple[Clue, ...] = ()


@dataclass(frozen=True)
class Rule:
    case: str
    """Empty for a message that points to no case."""
    sign: Sign
    anywhere: tuple[Clue, ...]
    unless: tuple[Clue, ...]
    only_error: bool
    confidence: str
    cause: str
    commands: tuple[str, ...]
    advice: str


@dataclass(frozen=True)
class Signatures:
    rules: tuple[Rule, ...]
    follow_on: Clue
    """What the other ranks and the launcher say once one rank has died."""


def load(bench: Path) -> Signatures:
    paths = sorted(bench.glob("*/signatures.toml"))
    if not paths:
        raise SetupError(f"no signatures.toml in any folder of {bench}")
    rules = [rule for path in paths for rule in _read(path, path.parent.name)[0]]
    generic, clues = _read(Path(__file__).with_name("generic.toml"), "")
    return Signatures((*rules, *generic), clues["follow-on"])


def _read(path: Path, case: str) -> tuple[list[Rule], dict[str, Clue]]:
    settings = Settings.load(path)
    values = settings.get("clues", dict)
    table = Settings(values, path, "clues.")
    clues = {name: _clue(table, name) for name in values}
    rules = [_rule(rule, settings, case, clues) for rule in settings.tables("rule")]
    if not rules:
        raise settings.error("rule", "is missing: say which clues show the fault")
    settings.close()
    return rules, clues


def _clue(table: Settings, name: str) -> Clue:
    phrases = []
    for text in table.strings(name):
        try:
            phrases.append(Phrase(text))
        except ValueError as error:
            raise table.error(name, f"holds {text!r}; a phrase {error}") from None
    if not phrases:
        raise table.error(name, "has no phrase")
    return tuple(phrases)


def _rule(settings: Settings, defaults: Settings, case: str, clues: dict[str, Clue]) -> Rule:
    def named(key: str) -> tuple[Clue, ...]:
        for name in settings.strings(key):
            if name not in clues:
                raise settings.error(key, f"names no clue: {name!r}{did_you_mean(name, clues)}")
        return tuple(clues[name] for name in settings.strings(key))

    def prose(key: str) -> str:
        return " ".join(settings.get(key, str, defaults.get(key, str, "")).split())

    default_commands = defaults.strings("next")
    rule = Rule(
        case=case,
        sign=Sign(sum(named("shows"), ()), named("near"), named("not_on_line")),
        anywhere=named("anywhere"),
        unless=named("unless"),
        only_error=settings.get("only_error", bool, False),
        confidence=settings.choice("confidence", CONFIDENCES) if case else "",
        cause=prose("cause"),
        commands=settings.strings("next") or default_commands,
        advice=prose("advice"),
    )
    settings.close()
    for key, value in (("shows", rule.sign.shows), ("cause", rule.cause), ("next", rule.commands)):
        if not value:
            raise settings.error(key, "is missing")
    return rule
