# mypy: allow-untyped-decorators
"""A layer's two wide outputs. Each one's backward sums its bias's gradient on the way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Value

# A program takes TILES tiles, one below the other, and loads up to STAGES of them ahead.
ROWS, COLUMNS, TILES, STAGES = map(tl.constexpr, (16, 128, 8, 3))
# GELU's tanh form is x * sigmoid(LINEAR * x + CUBIC * x³).
LINEAR = tl.constexpr(2 * (2 / torch.pi) ** 0.5)
CUBIC = tl.constexpr(0.044715 * LINEAR.value)


@triton.jit
def _sum_rows(partial: Value, sums: Value, rows: Value, width: Value) -> None:
    columns, total = tl.program_id(0) * 16 + tl.arange(0, 16), tl.zeros((256, 16), tl.float32)
    for first in range(0, rows, 256):
        row = first + tl.arange(0, 256)[:, None]
        total += tl.load(partial + row * width + columns, (row < rows) & (columns < width), 0)
    tl.store(sums + columns, tl.sum(total, 0), columns < width)


def sum_rows(partial: Tensor) -> Tensor:
    """`partial.sum(0)`, which leaves most of the GPU idle at these sizes."""
    sums = partial.new_empty(partial.shape[1:])
    _sum_rows[(triton.cdiv(sums.numel(), 16),)](partial, sums, len(partial), sums.numel())
    return sums


@triton.jit
def _columns() -> Value:
    return tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def _tile(number: Value, rows: Value, width: Value) -> Value:
    row = ((tl.program_id(1).to(tl.int64) * TILES + number) * ROWS + tl.arange(0, ROWS))[:, None]
    return row * width, (row < rows) & (_columns() < width)


def _grid(rows: int, width: int) -> tuple[int, int]:
    return triton.cdiv(width, COLUMNS.value), triton.cdiv(rows, ROWS.value * TILES.value)


@triton.jit
def _gelu(x: Value, bias: Value, y: Value, width: Value, blocks: Value) -> None:
    columns = tl.program_id(0) % blocks * 1024 + tl.arange(0, 1024)
    here, inside = (tl.program_id(0) // blocks).to(tl.int64) * width + columns, columns < width
    value = tl.load(x + here, inside).to(tl.float32) + tl.load(bias + columns, inside)
    tl.store(y + here, value * tl.sigmoid(value * (LINEAR + CUBIC * value * value)), inside)


@triton.jit
def _gelu_backward(
    x: Value, bias: Value, of_y: Value, of_x: Value, partial: Value, rows: Value, width: Value
) -> None:
    columns, total = _columns(), tl.zeros((ROWS, COLUMNS), tl.float32)
    shift = tl.load(bias + columns, columns < width, 0)
    for number in tl.range(TILES, num_stages=STAGES):
        start, inside = _tile(number, rows, width)
        value = tl.load(x + start + columns, inside, 0).to(tl.float32) + shift
        upstream = tl.load(of_y + start + columns, inside, 0).to(tl.float32)
        gate = tl.sigmoid(value * (LINEAR + CUBIC * value * value))
        gradient = upstream * gate * (1 + value * (1 - gate) * (LINEAR + 3 * CUBIC * value * value))
        tl.store(of_x + start + columns, gradient, inside)
        total += gradient
    tl.store(partial + tl.program_id(1) * width + columns, tl.sum(total, 0), columns < width)


class BiasAndGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        x, blocks = x.contiguous(), triton.cdiv(len(bias), 1024)
        y = torch.empty_like(x)
        _gelu[(x.numel() // len(bias) * blocks,)](x, bias, y, len(bias), blocks)
        ctx.save_for_backward(x, bias)
        return y

    @staticmethod
    def backward(ctx: Any, of_y: Tensor) -> tuple[Tensor, Tensor]:
        x, bias = ctx.saved_tensors
        grid = _grid(*(sizes := (x.numel() // len(bias), len(bias))))
        of_x, partial = torch.empty_like(x), bias.new_empty(grid[1], len(bias))
        _gelu_backward[grid](x, bias, of_y.contiguous(), of_x, partial, *sizes)
        return of_x, sum_rows(partial)


@triton.jit
def _pack(
    query: Value, key: Value, value: Value, packed: Value, partial: Value,
    rows: Value, width: Value, head: tl.constexpr,
) -> None:  # fmt: skip
    third, columns, total = tl.program_id(2), _columns(), tl.zeros((ROWS, COLUMNS), tl.float32)
    source = tl.where(third == 0, query, tl.where(third == 1, key, value))
    places = (columns // head * 3 + third) * head + columns % head
    for number in tl.range(TILES, num_stages=STAGES):
        start, inside = _tile(number, rows, width)
        tile = tl.load(source + start + columns, inside, 0)
        tl.store(packed + 3 * start + places, tile, inside)
        total += tile.to(tl.float32)
    tl.store(partial + tl.program_id(1) * 3 * width + places, tl.sum(total, 0), columns < width)


def pack(*thirds: Tensor) -> tuple[Tensor, Tensor]:
    """Three of [batch, head, sequence, channel] as megatron-core packs them, and the rows' sum."""
    batch, heads, length, head = thirds[0].shape
    rows, width = batch * length, heads * head
    grid, packed = _grid(rows, width), thirds[0].new_empty(batch, length, 3 * width)
    partial = packed.new_empty(grid[1], 3 * width, dtype=torch.float32)
    by_token = [third.transpose(1, 2).contiguous() for third in thirds]
    _pack[(*grid, 3)](*by_token, packed, partial, rows, width, head)
    return packed, sum_rows(partial)
