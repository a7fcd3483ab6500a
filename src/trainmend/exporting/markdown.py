"""Puts text into Markdown so that it stays text."""

import re


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def block(text: str, language: str = "") -> str:
    return f"{_fence(text, 3)}{language}\n{text.rstrip()}\n{_fence(text, 3)}"


def prose(text: str) -> str:
    """A commit message: what it puts in backticks is code, and the rest is plain."""
    parts = re.split(r"((?<![^\s(])`[^`]+`)", " ".join(text.split()))
    return "".join(
        part if index % 2 else re.sub(r"[\\`*_\[\]<>]", r"\\\g<0>", part)
        for index, part in enumerate(parts)
    )
