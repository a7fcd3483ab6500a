r"""Tests for the lampe.step_guard module."""

import pytest
import torch
from lampe.utils import GDStep
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:GDStep skipped")


def test_non_finite_gradient() -> None:
    layer = nn.Linear(3, 3)
    step = GDStep(torch.optim.SGD(layer.parameters(), lr=1e-3))
    before = layer.weight.detach().clone()

    loss = step((layer(torch.rand(3)).sum() * 0).sqrt())

    assert loss.isfinite()
    assert torch.equal(before, layer.weight)


def test_non_finite_loss_runs_backward() -> None:
    # Under DistributedDataParallel, the other ranks wait for this gradient
    layer = nn.Linear(3, 3)
    step = GDStep(torch.optim.SGD(layer.parameters(), lr=1e-3))
    gradients: list = []
    layer.weight.register_hook(gradients.append)

    step(layer(torch.rand(3)).sum() + float("inf"))

    assert len(gradients) == 1
    assert gradients[0].isnan().all()


def test_running_statistics() -> None:
    net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    step = GDStep(torch.optim.SGD(net.parameters(), lr=1e-3), module=net)

    step(net(torch.rand(8, 3)).square().mean())
    before = net[1].running_mean.clone()
    step(net(torch.full((8, 3), float("nan"))).square().mean())

    assert torch.equal(before, net[1].running_mean)


def test_stall() -> None:
    layer = nn.Linear(3, 3)
    step = GDStep(torch.optim.SGD(layer.parameters(), lr=1e-3))

    with pytest.raises(FloatingPointError, match="100 steps in a row"):
        for _ in range(100):
            step(layer(torch.rand(3)).sum() * float("nan"))
