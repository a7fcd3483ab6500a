"""Megatron-LM's dynamic loss scale. megatron-core's own class exists only on a GPU."""

from dataclasses import dataclass


@dataclass
class LossScale:
    value: float
    least: float
    window: float
    """It doubles after this many clean steps in a row."""
    hysteresis: int
    """Since it last doubled, the overflows that it takes to begin halving."""
    clean: int = 0
    overflows: int = 0

    def update(self, *, overflowed: bool) -> None:
        self.clean = 0 if overflowed else self.clean + 1
        self.overflows += overflowed
        if overflowed and self.overflows >= self.hysteresis:
            self.value = max(self.value / 2, self.least)
        elif self.clean >= self.window:
            self.value, self.clean, self.overflows = self.value * 2, 0, 0
