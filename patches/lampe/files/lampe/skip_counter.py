r"""Counts skipped steps, and ends a run that only skips."""

from __future__ import annotations

import sys
import warnings
from typing import Any


class SkipCounter:
    advice = ""
    _streak: Any = 0
    _skipped: Any = 0
    _warned = False

    def __init__(self, max_skips: int | None) -> None:
        if max_skips is not None and max_skips < 1:
            raise ValueError(f"max_skips must be at least 1, or None, not {max_skips}")
        self.max_skips = max_skips

    @property
    def skipped(self) -> int:
        return int(self._skipped)

    def count(self, skipped: Any) -> None:
        if isinstance(skipped, bool):  # compiled, torch 2.11 cannot multiply a counter by a bool
            skipped = int(skipped)
        self._skipped += skipped
        self._streak += skipped
        self._streak *= skipped

    def check(self) -> None:
        if not self.skipped:
            return
        why = "because the loss or its gradient was not finite."
        if self.max_skips is not None and (streak := int(self._streak)) >= self.max_skips:
            raise FloatingPointError(
                f"GDStep skipped {streak} steps in a row {why} Look for such values in the data, "
                f"or lower the learning rate. `max_skips=None` lifts this limit.{self.advice}"
            )
        if not self._warned:
            self._warned = True
            text = f"GDStep skipped a step {why} `step.guard.skipped` counts them.{self.advice}"
            try:
                warnings.warn(text, RuntimeWarning, stacklevel=3)
            except RuntimeWarning:  # `-W error` must not end a run that can go on
                print(f"RuntimeWarning: {text}", file=sys.stderr)
