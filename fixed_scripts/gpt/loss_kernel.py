# mypy: allow-untyped-decorators
"""Cross entropy that leaves its gradient in the place of the logits.

A row is still in the GPU's cache for its second pass, so memory is read once and written once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Value

BLOCK, WARPS = 16384, 32
KEEP, DROP = map(tl.constexpr, ("evict_last", "evict_first"))


@triton.jit
def _row(
    logits: Value, labels: Value, factor: Value, losses: Value, classes: Value, block: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * classes
    label = tl.load(labels + row)
    chosen = tl.load(logits + label, (label >= 0) & (label < classes), float("nan"))

    largest, total = -float("inf"), 0.0
    for first in range(0, classes, block):
        columns = first + tl.arange(0, block)
        values = tl.load(logits + columns, columns < classes, -float("inf"), eviction_policy=KEEP)
        values = values.to(tl.float32)
        before, largest = largest, tl.maximum(largest, tl.max(values))
        total = total * tl.exp(before - largest) + tl.sum(tl.exp(values - largest))
    log_total = tl.log(total)
    tl.store(losses + row, largest - chosen.to(tl.float32) + log_total)

    if factor is not None:
        tl.debug_barrier()  # every thread has read `chosen`
        multiple = tl.load(factor)
        for first in range(0, classes, block):
            columns = first + tl.arange(0, block)
            values = tl.load(logits + columns, columns < classes, eviction_policy=DROP)
            gradient = tl.exp(values.to(tl.float32) - largest - log_total)
            gradient -= (columns == label).to(tl.float32)
            tl.store(logits + columns, gradient * multiple, columns < classes, eviction_policy=DROP)


def cross_entropy(logits: Tensor, labels: Tensor, factor: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's loss and, given a `factor`, that multiple of its gradient."""
    rows, classes = logits.shape
    losses = logits.new_empty(rows, 1, dtype=torch.float32)
    _row[(rows,)](logits, labels.contiguous(), factor, losses, classes, BLOCK, num_warps=WARPS)
    return losses, logits
