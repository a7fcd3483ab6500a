"""The layers of `passes`, with Triton kernels for all that lies between the matrix products.

A matrix's gradient is added straight to its `grad`, which must exist.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fixed_scripts.gpt import bias_kernels, residual_kernels


class _Linear(torch.autograd.Function):
    """From a float32 weight. Autograd would first copy its gradient to float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        return _project(ctx, x, weight, None)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _project_back(ctx, upstream), None


class _QueryKeyValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, heads: int) -> Any:
        packed = _project(ctx, x, weight, bias.to(x.dtype))
        return packed.unflatten(-1, (heads, 3, -1)).transpose(1, 2).unbind(3)

    @staticmethod
    def backward(ctx: Any, *thirds: Tensor) -> tuple[Tensor | None, ...]:
        packed, of_bias = bias_kernels.pack(*thirds)
        return _project_back(ctx, packed), None, of_bias, None


def _project(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    ctx.save_for_backward(x, lowered := weight.to(x.dtype))
    ctx.weight = weight
    return functional.linear(x, lowered, bias)


def _project_back(ctx: Any, upstream: Tensor) -> Tensor:
    x, lowered = ctx.saved_tensors
    ctx.weight.grad.add_(upstream.flatten(0, 1).t() @ x.flatten(0, 1))
    of_x: Tensor = upstream @ lowered
    return of_x


_linear: Any = _Linear.apply
_add_and_norm: Any = residual_kernels.AddAndNorm.apply
_bias_and_gelu: Any = bias_kernels.BiasAndGelu.apply
_query_key_value: Any = _QueryKeyValue.apply

Weight = tuple[Tensor, Tensor]


def run(
    x: Tensor,
    layers: list[list[Weight]],
    final_norm: Weight,
    heads: int,
    eps: float,
    rates: tuple[float, float],
) -> Tensor:
    """A layer's first norm is made by the kernel that ends the layer before."""
    first, *following = (*(layer[0] for layer in layers), final_norm)
    normed = functional.layer_norm(x, x.shape[-1:], first[0].to(x.dtype), first[1].to(x.dtype), eps)
    for (_, qkv, projection, norm, up, down), next_norm in zip(layers, following, strict=True):
        query, key, value = _query_key_value(normed, *qkv, heads)
        context = functional.scaled_dot_product_attention(
            query, key, value, dropout_p=rates[0], is_causal=True
        )
        attended = _linear(context.transpose(1, 2).flatten(2), projection[0])
        x, normed = _add_and_norm(x, attended, projection[1], *norm, rates[1], eps)
        narrow = _linear(_bias_and_gelu(_linear(normed, up[0]), up[1]), down[0])
        x, normed = _add_and_norm(x, narrow, down[1], *next_norm, rates[1], eps)
    return normed
