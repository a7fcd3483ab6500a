# mypy: allow-untyped-decorators
"""Bias, dropout, the residual sum and the next layer norm, in one pass over memory each way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Value

from fixed_scripts.gpt.bias_kernels import sum_rows

PROGRAMS = 792  # six for each of an H100's processors


@triton.jit
def _forward(
    x: Value, branch: Value, bias: Value, scale: Value, shift: Value, seed: Value,
    total: Value, normed: Value, kept: Value, statistics: Value,
    rate: Value, gain: Value, eps: Value, width: Value, block: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    here, inside = row * width + columns, columns < width
    # One round of Philox gives four numbers, of which tl.rand would use one.
    a, b, c, d = tl.rand4x(tl.load(seed), row * (block // 4) + tl.arange(0, block // 4))
    keep = tl.interleave(tl.interleave(a, b), tl.interleave(c, d)) >= rate
    tl.store(kept + here, keep.to(tl.int8), inside)

    added = tl.load(branch + here, inside, 0).to(tl.float32) + tl.load(bias + columns, inside, 0)
    value = tl.load(x + here, inside, 0).to(tl.float32) + added * tl.where(keep, gain, 0)
    rounded = value.to(total.dtype.element_ty)
    tl.store(total + here, rounded, inside)

    mean = tl.sum(rounded.to(tl.float32)) / width
    centred = tl.where(inside, rounded.to(tl.float32) - mean, 0)
    inverse_std = tl.rsqrt(tl.sum(centred * centred) / width + eps)
    tl.store(statistics + 2 * row, mean)
    tl.store(statistics + 2 * row + 1, inverse_std)
    scaled = centred * inverse_std * tl.load(scale + columns, inside)
    tl.store(normed + here, scaled + tl.load(shift + columns, inside), inside)


@triton.jit
def _backward(
    total: Value, kept: Value, statistics: Value, scale: Value,
    of_total: Value, of_normed: Value, of_x: Value, of_branch: Value, partial: Value,
    gain: Value, rows: Value, width: Value, block: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, block)
    inside = columns < width
    weight = tl.load(scale + columns, inside, 0)
    of_bias = tl.zeros((block,), tl.float32)
    of_scale = tl.zeros((block,), tl.float32)
    of_shift = tl.zeros((block,), tl.float32)
    for row in range(tl.program_id(0).to(tl.int64), rows, tl.num_programs(0)):
        here = row * width + columns
        value = tl.load(total + here, inside, 0).to(tl.float32)
        upstream = tl.load(of_normed + here, inside, 0).to(tl.float32)
        gradient = tl.load(of_total + here, inside, 0).to(tl.float32)
        keep = tl.load(kept + here, inside, 0) != 0
        mean, inverse_std = tl.load(statistics + 2 * row), tl.load(statistics + 2 * row + 1)

        normal, weighted = (value - mean) * inverse_std, upstream * weight
        common = (tl.sum(weighted) + normal * tl.sum(weighted * normal)) / width
        gradient += (weighted - common) * inverse_std
        dropped = gradient * tl.where(keep, gain, 0)
        tl.store(of_x + here, gradient, inside)
        tl.store(of_branch + here, dropped, inside)
        of_bias += dropped
        of_scale += upstream * normal
        of_shift += upstream
    partial += tl.program_id(0) * 3 * width + columns
    tl.store(partial, of_bias, inside)
    tl.store(partial + width, of_scale, inside)
    tl.store(partial + 2 * width, of_shift, inside)


class AddAndNorm(torch.autograd.Function):
    """`x + dropout(branch + bias)`, and its layer norm. The three vectors are in float32."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, branch: Tensor, bias: Tensor, scale: Tensor, shift: Tensor,
        rate: float, eps: float,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        x, branch = x.contiguous(), branch.contiguous()
        rows, width = x.numel() // len(bias), len(bias)
        block = max(16, triton.next_power_of_2(width))
        sizes = {"width": width, "block": block, "num_warps": min(16, max(1, block // 256))}
        gain = 1 / (1 - rate) if rate < 1 else 0.0
        # From torch's generator, whose state a checkpoint holds. Evaluation must not move it.
        seed = torch.zeros((), dtype=torch.int64, device=x.device)
        if rate:
            seed.random_()
        total, normed = torch.empty_like(x), torch.empty_like(x)
        kept, statistics = torch.empty_like(x, dtype=torch.int8), bias.new_empty(rows, 2)
        outputs = total, normed, kept, statistics
        _forward[(rows,)](x, branch, bias, scale, shift, seed, *outputs, rate, gain, eps, **sizes)
        ctx.save_for_backward(total, kept, statistics, scale)
        ctx.settings = gain, rows, sizes
        return total, normed

    @staticmethod
    def backward(ctx: Any, of_total: Tensor, of_normed: Tensor) -> tuple[Tensor | None, ...]:
        total, _, _, scale = saved = ctx.saved_tensors
        gain, rows, sizes = ctx.settings
        upstream = of_total.contiguous(), of_normed.contiguous()
        gradients = torch.empty_like(total), torch.empty_like(total)
        partial = scale.new_empty(min(rows, PROGRAMS), 3, len(scale))
        _backward[(len(partial),)](*saved, *upstream, *gradients, partial, gain, rows, **sizes)
        return *gradients, *sum_rows(partial), None, None
