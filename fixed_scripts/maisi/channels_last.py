"""Keeps the UNet's activations in the layout that tensor cores take, under float16 autocast.

cuDNN otherwise converts each convolution's input and output. torch's group norm and resampling
would convert them back, so they are replaced. Each value has the type that autocast gives it, and
the weights keep their names and their layout.
"""

from typing import Any

import torch
from monai.networks.nets.diffusion_model_unet import DiffusionUNetResnetBlock
from torch import Tensor, nn

from fixed_scripts.maisi.norm_kernels import Normalise

_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}
_normalise: Any = Normalise.apply


class _Lowered(torch.autograd.Function):
    """Type and layout change in one copy, each way."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return weight.to(torch.float16, memory_format=_LAYOUTS[weight.dim()])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return upstream.to(torch.float32, memory_format=torch.contiguous_format)


_lowered: Any = _Lowered.apply


def _convolve(self: Any, input: Tensor) -> Any:
    weight, bias, channels = self.weight, self.bias, self.out_channels
    if channels % 8 == 0 or self.groups > 1 or bias is None:
        return self._conv_forward(input, _lowered(weight), bias)
    # cuDNN's fast kernels need a multiple of 8 channels, and a latent has 4.
    weight, bias = (
        torch.cat([each, each.new_zeros(-channels % 8, *each.shape[1:])]) for each in (weight, bias)
    )
    return self._conv_forward(input, _lowered(weight), bias)[:, :channels]


class _Conv2d(nn.Conv2d):
    forward = _convolve


class _Conv3d(nn.Conv3d):
    forward = _convolve


class _GroupNorm(nn.GroupNorm):
    then_silu = False
    gives = torch.float32

    def forward(self, input: Tensor) -> Tensor:
        last = input.movedim(1, -1)
        settings = self.num_groups, self.eps, self.then_silu, self.gives
        output: Tensor = _normalise(last.flatten(1, -2), self.weight, self.bias, *settings)
        return output.view(last.shape).movedim(-1, 1)


class _SiLUOfEmbedding(nn.SiLU):
    """A block has one module for three activations. Its norms now do the other two."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if input.dim() == 2 else input


def _in_pairs(x: Tensor, size: int) -> Tensor:
    """[sample, channel, *axes] as [sample, axis / size, size, …, channel]."""
    axes = [part for length in x.shape[2:] for part in (length // size, size)]
    return x.movedim(1, -1).reshape(len(x), *axes, x.size(1))


class _Doubled(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        pairs = _in_pairs(x.float(), 1).expand(-1, *[-1, 2] * (x.dim() - 2), -1)
        doubled = [2 * length for length in x.shape[2:]]
        return pairs.reshape(len(x), *doubled, x.size(1)).movedim(-1, 1)


class _Halved(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        pairs = _in_pairs(x, 2)
        return pairs.mean(tuple(range(2, pairs.dim() - 1, 2))).movedim(-1, 1)


_REPLACEMENTS: dict[type, type] = {nn.Conv2d: _Conv2d, nn.Conv3d: _Conv3d, nn.GroupNorm: _GroupNorm}


def _fuse_silu(norm: Any, *, feeds_convolution: bool = True) -> None:
    norm.then_silu, norm.gives = True, torch.float16 if feeds_convolution else torch.float32


def speed_up(unet: Any) -> None:
    """Only for MONAI's own DiffusionModelUNetMaisi: it relies on the order of its layers."""
    for module in unet.modules():
        module.__class__ = _REPLACEMENTS.get(type(module), type(module))
    blocks: list[Any] = [m for m in unet.modules() if type(m) is DiffusionUNetResnetBlock]
    for block in blocks:
        _fuse_silu(block.norm1, feeds_convolution=not (block.up or block.down))
        _fuse_silu(block.norm2)
        block.nonlinearity = _SiLUOfEmbedding()
        if block.up:
            block.upsample = _Doubled()
        elif block.down:
            block.downsample = _Halved()
    _fuse_silu(unet.out[0])
    unet.out[1] = nn.Identity()
