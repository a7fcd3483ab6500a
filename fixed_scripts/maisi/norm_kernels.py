# mypy: allow-untyped-decorators
"""Group normalisation, with or without SiLU, for tensors of [sample, voxel, channel].

All arithmetic is in float32. A program takes some of the tiles of one strip of channels, and
torch adds up the programs' sums. There are no atomics, so a result is the same each time.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Value

VOXELS = tl.constexpr(32)
CHANNELS = tl.constexpr(64)
PROGRAMS = 1024


@triton.jit
def _strip() -> Value:
    return tl.program_id(2).to(tl.int64), tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)


@triton.jit
def _tile(first: Value, voxels: Value, channels: Value) -> Value:
    sample, channel = _strip()
    voxel = first + tl.arange(0, VOXELS)
    offsets = (sample * voxels + voxel[:, None]) * channels + channel[None, :]
    return offsets, (voxel[:, None] < voxels) & (channel[None, :] < channels)


@triton.jit
def _pivot(x: Value, voxels: Value, channels: Value, width: Value) -> Value:
    """A value of each channel's group. Sums around it keep their digits if the mean is large."""
    sample, channel = _strip()
    offsets = (sample * voxels + voxels // 3) * channels + channel // width * width
    return tl.load(x + offsets, channel < channels, 0).to(tl.float32)


@triton.jit
def _store_sums(partial: Value, first: Value, second: Value, channels: Value) -> None:
    """Into [sample, 2, channel, program]."""
    sample, channel = _strip()
    partial += (2 * sample * channels + channel) * tl.num_programs(1) + tl.program_id(1)
    tl.store(partial, first, channel < channels)
    tl.store(partial + channels * tl.num_programs(1), second, channel < channels)


@triton.jit
def _group_means(sums: Value, voxels: Value, channels: Value, width: Value) -> Value:
    """From [sample, 2, group], for each channel."""
    sample, channel = _strip()
    groups, count = channels // width, 1.0 * voxels * width
    sums += 2 * sample * groups + channel // width
    first = tl.load(sums, channel < channels, 0)
    return first / count, tl.load(sums + groups, channel < channels, 0) / count


@triton.jit
def _constants(
    x: Value, moments: Value, weight: Value, bias: Value, eps: Value,
    voxels: Value, channels: Value, width: Value,
) -> Value:  # fmt: skip
    _, channel = _strip()
    first, second = _group_means(moments, voxels, channels, width)
    mean = _pivot(x, voxels, channels, width) + first
    inverse_std = tl.rsqrt(tl.abs(second - first * first) + eps)
    scale = tl.load(weight + channel, channel < channels, 0)
    return mean, inverse_std, scale, tl.load(bias + channel, channel < channels, 0)


@triton.jit
def _moments(x: Value, partial: Value, voxels: Value, channels: Value, width: Value) -> None:
    pivot = _pivot(x, voxels, channels, width)
    plain = tl.zeros((VOXELS, CHANNELS), tl.float32)
    squared = tl.zeros((VOXELS, CHANNELS), tl.float32)
    for first in range(tl.program_id(1) * VOXELS, voxels, tl.num_programs(1) * VOXELS):
        offsets, inside = _tile(first, voxels, channels)
        value = tl.where(inside, tl.load(x + offsets, inside).to(tl.float32) - pivot, 0)
        plain += value
        squared += value * value
    _store_sums(partial, tl.sum(plain, 0), tl.sum(squared, 0), channels)


@triton.jit
def _forward(
    x: Value, moments: Value, weight: Value, bias: Value, eps: Value, y: Value,
    voxels: Value, channels: Value, width: Value, silu: tl.constexpr,
) -> None:  # fmt: skip
    mean, inverse_std, scale, shift = _constants(
        x, moments, weight, bias, eps, voxels, channels, width
    )
    for first in range(tl.program_id(1) * VOXELS, voxels, tl.num_programs(1) * VOXELS):
        offsets, inside = _tile(first, voxels, channels)
        value = (tl.load(x + offsets, inside).to(tl.float32) - mean) * inverse_std * scale + shift
        if silu:
            value *= tl.sigmoid(value)
        tl.store(y + offsets, value, inside)


@triton.jit
def _normal_and_upstream(
    x: Value, dy: Value, offsets: Value, inside: Value,
    mean: Value, inverse_std: Value, scale: Value, shift: Value, silu: tl.constexpr,
) -> Value:  # fmt: skip
    """A normalised tile, and the gradient that reaches it through SiLU: 0 outside the tensor."""
    normal = (tl.load(x + offsets, inside, 0).to(tl.float32) - mean) * inverse_std
    upstream = tl.load(dy + offsets, inside, 0).to(tl.float32)
    if silu:
        value = normal * scale + shift
        gate = tl.sigmoid(value)
        upstream = upstream * gate * (1 + value * (1 - gate))
    return normal, upstream


@triton.jit
def _gradient_sums(
    x: Value, moments: Value, weight: Value, bias: Value, eps: Value,
    dy: Value, partial: Value, scaled: Value,
    voxels: Value, channels: Value, width: Value, silu: tl.constexpr,
) -> None:  # fmt: skip
    mean, inverse_std, scale, shift = _constants(
        x, moments, weight, bias, eps, voxels, channels, width
    )
    of_bias = tl.zeros((VOXELS, CHANNELS), tl.float32)
    of_weight = tl.zeros((VOXELS, CHANNELS), tl.float32)
    for first in range(tl.program_id(1) * VOXELS, voxels, tl.num_programs(1) * VOXELS):
        offsets, inside = _tile(first, voxels, channels)
        normal, upstream = _normal_and_upstream(
            x, dy, offsets, inside, mean, inverse_std, scale, shift, silu
        )
        of_bias += upstream
        of_weight += upstream * normal
    bias_sum, weight_sum = tl.sum(of_bias, 0), tl.sum(of_weight, 0)
    _store_sums(partial, bias_sum, weight_sum, channels)
    _store_sums(scaled, bias_sum * scale, weight_sum * scale, channels)


@triton.jit
def _backward(
    x: Value, moments: Value, weight: Value, bias: Value, eps: Value,
    dy: Value, sums: Value, dx: Value,
    voxels: Value, channels: Value, width: Value, silu: tl.constexpr,
) -> None:  # fmt: skip
    mean, inverse_std, scale, shift = _constants(
        x, moments, weight, bias, eps, voxels, channels, width
    )
    through_mean, through_std = _group_means(sums, voxels, channels, width)
    for first in range(tl.program_id(1) * VOXELS, voxels, tl.num_programs(1) * VOXELS):
        offsets, inside = _tile(first, voxels, channels)
        normal, upstream = _normal_and_upstream(
            x, dy, offsets, inside, mean, inverse_std, scale, shift, silu
        )
        gradient = (upstream * scale - through_mean - normal * through_std) * inverse_std
        tl.store(dx + offsets, gradient, inside)


class Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor,
        groups: int, eps: float, silu: bool, dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        x = x.contiguous()
        samples, voxels, channels = x.shape
        strips = triton.cdiv(channels, CHANNELS.value)
        programs = min(triton.cdiv(voxels, VOXELS.value), triton.cdiv(PROGRAMS, strips * samples))
        grid, sizes = (strips, programs, samples), (voxels, channels, channels // groups)

        partial = weight.new_empty(samples, 2, channels, programs)
        _moments[grid](x, partial, *sizes)
        moments = partial.view(samples, 2, groups, -1).sum(3)
        y = torch.empty_like(x, dtype=dtype)
        _forward[grid](x, moments, weight, bias, eps, y, *sizes, silu)
        ctx.save_for_backward(x, moments, weight, bias)
        ctx.settings = grid, sizes, groups, eps, silu
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, _, weight, _ = saved = ctx.saved_tensors
        grid, sizes, groups, eps, silu = ctx.settings
        dy, dx = dy.contiguous(), torch.empty_like(x)
        partial, scaled = weight.new_empty(2, len(x), 2, len(weight), grid[1])
        _gradient_sums[grid](*saved, eps, dy, partial, scaled, *sizes, silu)
        sums = scaled.view(len(x), 2, groups, -1).sum(3)
        _backward[grid](*saved, eps, dy, sums, dx, *sizes, silu)
        of_bias, of_weight = partial.sum((0, 3))
        return dx, of_weight, of_bias, None, None, None, None
