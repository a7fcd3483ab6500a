"""The layers of `passes`, with Triton kernels for all that lies between the matrix products."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from fixed_scripts.gpt import bias_kernels, residual_kernels

_add_and_norm: Any = residual_kernels.AddAndNorm.apply
_bias_and_gelu: Any = bias_kernels.BiasAndGelu.apply
_query_key_value: Any = bias_kernels.QueryKeyValue.apply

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

    def linear(inputs: Tensor, part: Weight) -> Tensor:
        return functional.linear(inputs, part[0].to(inputs.dtype))

    first, *following = (*(layer[0] for layer in layers), final_norm)
    normed = functional.layer_norm(x, x.shape[-1:], first[0].to(x.dtype), first[1].to(x.dtype), eps)
    for (_, qkv, projection, norm, up, down), next_norm in zip(layers, following, strict=True):
        query, key, value = _query_key_value(normed, *qkv, heads)
        context = functional.scaled_dot_product_attention(
            query, key, value, dropout_p=rates[0], is_causal=True
        )
        attended = linear(context.transpose(1, 2).flatten(2), projection)
        x, normed = _add_and_norm(x, attended, projection[1], *norm, rates[1], eps)
        narrow = linear(_bias_and_gelu(linear(normed, up), up[1]), down)
        x, normed = _add_and_norm(x, narrow, down[1], *next_norm, rates[1], eps)
    return normed
