"""All gradients in one buffer, so that zeroing, reducing and clipping are one operation each."""

from collections.abc import Sequence

import torch
from torch import Tensor


def attach_flat(weights: Sequence[Tensor]) -> Tensor:
    """Makes each weight's `grad` a view of the buffer that it returns."""
    # Fused optimizers take their fast path only for aligned tensors.
    sizes = [-(-weight.numel() // 4) * 4 for weight in weights]
    flat = torch.zeros(sum(sizes), device=weights[0].device)
    for weight, part in zip(weights, flat.split(sizes), strict=True):
        weight.grad = part[: weight.numel()].view_as(weight)
    return flat
