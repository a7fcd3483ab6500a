# mypy: allow-untyped-decorators
"""A layer's two wide outputs. Each one's backward sums its bias's gradient on the way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from triton.language import tensor as Value

ROWS, COLUMNS, TILES = tl.constexpr(8), tl.constexpr(256), tl.constexpr(8)
# GELU's tanh form is x * sigmoid(LINEAR * x + CUBIC * x³).
LINEAR = tl.constexpr(2 * (2 / torch.pi) ** 0.5)
CUBIC = tl.constexpr(0.044715 * LINEAR.value)


@triton.jit
def _columns() -> Value:
    return tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def _tile(number: Value, rows: Value, width: Value) -> Value:
    row = ((tl.program_id(0).to(tl.int64) * TILES + number) * ROWS + tl.arange(0, ROWS))[:, None]
    return row * width, (row < rows) & (_columns() < width)


def _grid(rows: int, width: int) -> tuple[int, int]:
    return triton.cdiv(rows, ROWS.value * TILES.value), triton.cdiv(width, COLUMNS.value)


@triton.jit
def _gelu(x: Value, bias: Value, y: Value, rows: Value, width: Value) -> None:
    columns = _columns()
    shift = tl.load(bias + columns, columns < width)
    for number in range(TILES):
        start, inside = _tile(number, rows, width)
        value = tl.load(x + start + columns, inside).to(tl.float32) + shift
        gate = tl.sigmoid(value * (LINEAR + CUBIC * value * value))
        tl.store(y + start + columns, value * gate, inside)


@triton.jit
def _gelu_backward(
    x: Value, bias: Value, of_y: Value, of_x: Value, partial: Value, rows: Value, width: Value
) -> None:
    columns = _columns()
    shift, total = (
        tl.load(bias + columns, columns < width, 0),
        tl.zeros((ROWS, COLUMNS), tl.float32),
    )
    for number in range(TILES):
        start, inside = _tile(number, rows, width)
        value = tl.load(x + start + columns, inside, 0).to(tl.float32) + shift
        gate = tl.sigmoid(value * (LINEAR + CUBIC * value * value))
        slope = gate * (1 + value * (1 - gate) * (LINEAR + 3 * CUBIC * value * value))
        gradient = tl.load(of_y + start + columns, inside, 0).to(tl.float32) * slope
        tl.store(of_x + start + columns, gradient, inside)
        total += gradient
    tl.store(partial + tl.program_id(0) * width + columns, tl.sum(total, 0), columns < width)


class BiasAndGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        x, sizes = x.contiguous(), (x.numel() // len(bias), len(bias))
        _gelu[_grid(*sizes)](x, bias, y := torch.empty_like(x), *sizes)
        ctx.save_for_backward(x, bias)
        return y

    @staticmethod
    def backward(ctx: Any, of_y: Tensor) -> tuple[Tensor, Tensor]:
        x, bias = ctx.saved_tensors
        grid = _grid(*(sizes := (x.numel() // len(bias), len(bias))))
        of_x, partial = torch.empty_like(x), bias.new_empty(grid[0], len(bias))
        _gelu_backward[grid](x, bias, of_y.contiguous(), of_x, partial, *sizes)
        return of_x, partial.sum(0)


@triton.jit
def _pack(
    third: Value, packed: Value, partial: Value, first: Value, rows: Value, width: Value,
    head: tl.constexpr,
) -> None:  # fmt: skip
    columns, total = _columns(), tl.zeros((ROWS, COLUMNS), tl.float32)
    places = columns // head * (3 * head) + columns % head + first
    for number in range(TILES):
        start, inside = _tile(number, rows, width)
        value = tl.load(third + start + columns, inside, 0)
        tl.store(packed + 3 * start + places, value, inside)
        total += value.to(tl.float32)
    tl.store(partial + tl.program_id(0) * 3 * width + places, tl.sum(total, 0), columns < width)


class QueryKeyValue(torch.autograd.Function):
    """Each as [batch, head, sequence, channel], from megatron-core's packed float32 weights."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, heads: int) -> Any:
        ctx.save_for_backward(x, lowered := weight.to(x.dtype))
        packed = functional.linear(x, lowered, bias.to(x.dtype))
        return packed.unflatten(-1, (heads, 3, -1)).transpose(1, 2).unbind(3)

    @staticmethod
    def backward(ctx: Any, *thirds: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        flat, head = x.flatten(0, 1), thirds[0].size(-1)
        grid, packed = _grid(*flat.shape), x.new_empty(len(flat), len(weight))
        partial = x.new_empty(grid[0], len(weight), dtype=torch.float32)
        for number, third in enumerate(thirds):
            by_token = third.transpose(1, 2).contiguous()
            _pack[grid](by_token, packed, partial, number * head, *flat.shape, head)
        return (packed @ weight).view_as(x), packed.t() @ flat, partial.sum(0), None
