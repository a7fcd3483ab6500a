"""The demo's estimator: a ResNet-18 of any width that feeds a neural spline flow."""

import torch
import zuko
from lampe.inference import NPE
from torch import Tensor, nn


class _Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = 1 if before == after else 2
        self.path = nn.Sequential(
            *_normalized(before, after, 3, stride), nn.ReLU(), *_normalized(after, after, 3, 1)
        )
        self.bypass = nn.Sequential(*(_normalized(before, after, 1, 2) if stride == 2 else ()))

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.path(x) + self.bypass(x))


def _normalized(before: int, after: int, kernel: int, stride: int) -> list[nn.Module]:
    return [
        nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(after),
    ]


class Estimator(nn.Module):
    def __init__(self, width: int, features: int, transforms: int, hidden: list[int]) -> None:
        super().__init__()
        self.trunk = nn.Sequential(*_normalized(1, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        channels = width
        for stage in range(4):
            before, channels = channels, width << stage
            self.trunk.extend([_Block(before, channels), _Block(channels, channels)])
        self.head = nn.Linear(channels, features)
        self.npe = NPE(1, features, zuko.flows.NSF, transforms=transforms, hidden_features=hidden)

    def forward(self, theta: Tensor, images: Tensor) -> Tensor:
        features = self.head(self.trunk(images[:, None]).mean((2, 3)))
        log_density: Tensor = self.npe(theta, features)
        return log_density
