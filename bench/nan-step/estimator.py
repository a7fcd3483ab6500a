"""The reported kind of estimator: a ResNet-18 on images, feeding a neural spline flow."""

from typing import Any

import torch
import zuko
from lampe.inference import NPE, NPELoss
from lampe.utils import GDStep
from torch import Tensor, nn

import harness


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(
            _convolution(inputs, outputs, 3, stride),
            nn.ReLU(),
            _convolution(outputs, outputs, 3, 1),
        )
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.branch(x) + self.shortcut(x))


class Estimator(nn.Module):
    """`width` is 64 in the real network."""

    def __init__(self, width: int, transforms: int) -> None:
        super().__init__()
        widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
        self.embedding = nn.Sequential(
            _convolution(1, width, 7, 2),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, padding=1),
            *map(_Residual, widths, widths[1:]),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(8 * width, 4 * width),
        )
        hidden = [4 * width] * 2 * transforms
        self.npe = NPE(1, 4 * width, zuko.flows.NSF, transforms=transforms, hidden_features=hidden)

    def forward(self, theta: Tensor, images: Tensor) -> Tensor:
        log_density: Tensor = self.npe(theta, self.embedding(images))
        return log_density


class Training:
    """An estimator with its loss and step, as a lampe user sets them up."""

    def __init__(
        self,
        arm: harness.Arm,
        *,
        width: int = 4,
        transforms: int = 1,
        clip: float | None = 5.0,
        fused: bool | None = None,
    ) -> None:
        torch.manual_seed(0)
        self.device = arm.device
        self.estimator = Estimator(width, transforms).to(arm.device)
        self.loss = NPELoss(self.estimator)
        self.optimizer = torch.optim.AdamW(self.estimator.parameters(), lr=3e-4, fused=fused)
        # The one change that a caller makes; the original has no such argument.
        rollback: dict[str, Any] = {"module": self.estimator} if arm.patched else {}
        self.step = GDStep(self.optimizer, clip=clip, **rollback)

    def batch(self, size: int = 8, pixels: int = 32) -> tuple[Tensor, Tensor]:
        theta = torch.rand(size, 1, device=self.device) * 2 - 1
        noise = torch.randn(size, 1, pixels, pixels, device=self.device)
        return theta, noise + theta[..., None, None]
