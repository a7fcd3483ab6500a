"""A setting's value as people type it. transformers takes "false" for true, and ignores "Auto"."""

import json
import unicodedata


def word(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().removesuffix(".").lower()


def unquoted(text: str) -> str | float:
    """The number or truth value that it spells, or else the text itself."""
    try:
        value = json.loads(word(text))
    except (RecursionError, ValueError):
        return text
    return value if isinstance(value, int | float) else text
