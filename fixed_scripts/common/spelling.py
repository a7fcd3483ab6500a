"""A setting's value as people type it. transformers takes "false" for true, and ignores "Auto"."""

import re
import unicodedata

_TRUTH = {"true": True, "false": False}
# With a comma or a unit in it, a number could be read in two ways.
_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?")
_MAX_DIGITS = 100


def word(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().removesuffix(".").lower()


def unquoted(text: str) -> str | float:
    """The number or truth value that it spells, or else the text itself."""
    if (plain := word(text)) in _TRUTH:
        return _TRUTH[plain]
    if len(plain) > _MAX_DIGITS or not _NUMBER.fullmatch(plain):
        return text
    if any(unicodedata.category(letter) == "No" for letter in text):  # 10² would become 102
        return text
    return int(plain) if plain.lstrip("+-").isdecimal() else float(plain)
