"""Group normalisation for few, large groups.

torch's kernel gives each group's statistics to one block of threads, so a batch of one volume
leaves most of the GPU idle. Its general reduction does not.
"""

from typing import Any

import torch
from torch import Tensor, nn

LARGE_GROUP = 2**15


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: nn.GroupNorm) -> Tensor:
        grouped = x.view(len(x), norm.num_groups, x.size(1) // norm.num_groups, -1)
        variance, mean = torch.var_mean(grouped, dim=(2, 3), correction=0, keepdim=True)
        inverse_std = (variance + norm.eps).rsqrt()
        scale = inverse_std * weight.view(norm.num_groups, -1, 1)
        shift = bias.view(norm.num_groups, -1, 1).addcmul(mean, scale, value=-1)
        ctx.save_for_backward(x, mean.flatten(1), inverse_std.flatten(1), weight)
        ctx.sizes = len(x), x.size(1), grouped.size(3), norm.num_groups
        return shift.addcmul(grouped, scale).view_as(x)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = torch.ops.aten.native_group_norm_backward(
            upstream.contiguous(), *ctx.saved_tensors, *ctx.sizes, ctx.needs_input_grad[:3]
        )
        return *gradients, None


_normalise: Any = _Normalise.apply


class _WideGroupNorm(nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        if not self.affine or input[0].numel() < LARGE_GROUP * self.num_groups:
            return super().forward(input)
        # In float32, as autocast would have it.
        output: Tensor = _normalise(input.float().contiguous(), self.weight, self.bias, self)
        return output


def speed_up(network: nn.Module) -> None:
    """The weights and their names stay as they are."""
    for module in network.modules():
        if type(module) is nn.GroupNorm:
            module.__class__ = _WideGroupNorm
