"""The scripts' Triton kernels give torch's numbers: on a GPU, or in `nox -s kernels` on the CPU."""

import copy
import os

import pytest
import torch
from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi
from torch.nn import functional

pytest.importorskip("triton")

import gpt_job
from fixed_scripts.common import triton_support
from fixed_scripts.gpt import loss_kernel, passes, residual_kernels
from fixed_scripts.maisi import channels_last, norm_kernels

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
pytestmark = [] if INTERPRETED else [pytest.mark.gpu]


def error(actual, expected):
    return ((actual.double() - expected).norm() / expected.double().norm()).item()


@pytest.mark.parametrize(
    ("shape", "groups", "mean", "silu", "dtype"),
    [
        ((1, 4096, 192), 32, 0, True, torch.float16),
        ((3, 105, 20), 4, 3, True, torch.float32),
        ((2, 700, 72), 72, 1000, False, torch.float32),
        ((2, 1, 16), 1, 0, False, torch.float32),
    ],
)
def test_the_group_norm_equals_torchs_in_float64(shape, groups, mean, silu, dtype, monkeypatch):
    monkeypatch.setattr(norm_kernels, "PROGRAMS", 16)  # so that each takes several tiles
    x = (mean + torch.randn(shape, device=DEVICE)).to(dtype)
    inputs = [each.requires_grad_() for each in (x, *torch.randn(2, shape[2], device=DEVICE))]
    upstream = torch.randn_like(x)
    y = norm_kernels.Normalise.apply(*inputs, groups, 1e-6, silu, dtype)

    exact = [each.detach().double().requires_grad_() for each in inputs]
    wanted = functional.group_norm(exact[0].mT, groups, *exact[1:], 1e-6).mT
    wanted = functional.silu(wanted) if silu else wanted
    actual = y, *torch.autograd.grad(y, inputs, upstream)
    expected = wanted, *torch.autograd.grad(wanted, exact, upstream.double())
    for ours, theirs in zip(actual, expected, strict=True):
        assert error(ours, theirs) < (4e-4 if ours.dtype == torch.float16 else 1e-7 * (mean + 20))


def test_an_overflow_gets_through_the_group_norm_to_the_loss_scaler():
    x, weight = torch.randn(1, 40, 8, device=DEVICE), torch.ones(8, device=DEVICE)
    y = norm_kernels.Normalise.apply(x.requires_grad_(), weight, weight, 2, 1e-6, True, x.dtype)
    upstream = torch.ones_like(y)
    upstream[0, 39, 7] = torch.inf
    assert not torch.autograd.grad(y, x, upstream)[0].isfinite().all()


@pytest.mark.parametrize(("size", "updown"), [((4, 8, 4), True), ((8, 4), True), ((4,) * 3, False)])
def test_channels_last_is_as_close_to_float64_as_autocast_is(size, updown):
    plain = DiffusionModelUNetMaisi(
        len(size), 4, 4, 1, (16, 32), (False, True), 4, resblock_updown=updown, include_fc=True
    ).to(DEVICE)
    for weight in plain.parameters():
        weight.data += 0.05 * torch.randn_like(weight)  # some start at zero
    channels_last.speed_up(fast := copy.deepcopy(plain))
    x, upstream = torch.randn(2, 2, 4, *size, device=DEVICE)

    def results(unet, dtype):
        with torch.autocast(DEVICE, torch.float16):
            y = unet(x.to(dtype), torch.tensor([3, 700], device=DEVICE))
        found = torch.autograd.grad(y, list(unet.parameters()), upstream, allow_unused=True)
        return y, torch.cat([each.flatten() for each in found if each is not None])

    exact = results(copy.deepcopy(plain).double(), torch.float64)
    ours, theirs = results(fast, torch.float32), results(plain, torch.float32)
    for actual, usual, expected in zip(ours, theirs, exact, strict=True):
        assert error(actual, expected) < 1.5 * error(usual, expected)
    assert list(fast.state_dict()) == list(plain.state_dict())
    assert all(weight.is_contiguous() for weight in fast.state_dict().values())


@pytest.mark.parametrize(
    ("classes", "dtype"),
    [(51200, torch.float16), (131, torch.float32), (20000, torch.float32)]
    + [(50304, torch.bfloat16)] * (not INTERPRETED),  # the interpreter rounds bfloat16 wrongly
)
def test_the_cross_entropy_equals_torchs_in_float64(classes, dtype):
    logits = (30 + 4 * torch.randn(5, classes, device=DEVICE)).to(dtype)
    labels = torch.tensor([0, classes - 1, 7, 7, classes // 2], device=DEVICE)
    exact = logits.double().requires_grad_()
    expected = functional.cross_entropy(exact, labels, reduction="none")
    (8 * expected.sum()).backward()

    losses, untouched = loss_kernel.cross_entropy(logits, labels, None)
    assert error(losses.flatten(), expected) < 1e-6
    assert torch.equal(untouched.double(), exact)
    again, gradient = loss_kernel.cross_entropy(logits, labels, losses.new_tensor(8))
    assert torch.equal(again, losses)
    assert error(gradient, exact.grad) < max(2e-6, torch.finfo(dtype).eps / 2)


@pytest.mark.parametrize("spoiled", [torch.inf, torch.nan])
def test_a_logit_that_overflowed_spoils_only_its_rows_loss(spoiled):
    logits, labels = torch.randn(2, 50, device=DEVICE), torch.tensor([1, 1], device=DEVICE)
    logits[1, 49] = spoiled
    losses, _ = loss_kernel.cross_entropy(logits, labels, logits.new_ones(()))
    assert losses.isfinite().flatten().tolist() == [True, False]


@pytest.mark.parametrize("megatron_device", [DEVICE], indirect=True)
def test_fused_layers_give_gptmodels_loss_and_gradients(megatron_device, monkeypatch):
    monkeypatch.setattr(passes, "LOSS_ROWS", 8)
    monkeypatch.setattr(passes, "IN_PLACE_LOGITS", 0)
    monkeypatch.setattr(passes, "_compile", None)
    if INTERPRETED:
        monkeypatch.setattr(triton_support, "is_usable", lambda _: True)
    network = gpt_job.tiny_model().to(DEVICE)
    tokens = torch.randint(gpt_job.ROWS, (7, 13), device=DEVICE)
    gpt_job.assert_passes_match_megatron(network, tokens, recompute=False, compiled=True)


@pytest.mark.parametrize(("width", "dtype"), [(768, torch.float16), (300, torch.float32)])
def test_the_residual_kernel_equals_torchs_under_its_own_mask(width, dtype, monkeypatch):
    monkeypatch.setattr(residual_kernels, "PROGRAMS", 16)
    x, branch, *upstream = torch.randn(4, 3, 23, width, device=DEVICE, dtype=dtype)
    inputs = [each.requires_grad_() for each in (x, branch, *torch.randn(3, width, device=DEVICE))]
    outputs = residual_kernels.AddAndNorm.apply(*inputs, 0.25, 1e-5)
    kept = outputs[0].grad_fn.saved_tensors[1]

    exact = [each.detach().double().requires_grad_() for each in inputs]
    total = exact[0] + (exact[1] + exact[2]) * kept / 0.75
    wanted = total, functional.layer_norm(total, [width], *exact[3:], 1e-5)
    actual = *outputs, *torch.autograd.grad(outputs, inputs, upstream)
    expected = *wanted, *torch.autograd.grad(wanted, exact, [each.double() for each in upstream])
    for ours, theirs in zip(actual, expected, strict=True):
        assert error(ours, theirs) < (4e-4 if dtype == torch.float16 else 1e-6)


def test_dropout_is_independent_at_its_rate_and_follows_torchs_seed():
    ones, vector = torch.ones(64, 768, device=DEVICE), torch.zeros(768, device=DEVICE)

    def mask(rate=0.1):
        total, _ = residual_kernels.AddAndNorm.apply(0 * ones, ones, *[vector] * 3, rate, 1e-5)
        return (total != 0).double()

    torch.manual_seed(1)
    first, second = mask(), mask()
    assert abs(first.mean() - 0.9) < 0.006
    neighbours = [second, first.roll(1, 0), *(first.roll(by, 1) for by in (1, 2, 4, 192, 256))]
    for other in neighbours:
        assert abs((first * other).mean() - 0.81) < 0.01

    torch.manual_seed(1)
    assert mask(0.0).all(), "as in evaluation, which must draw nothing"
    assert torch.equal(mask(), first)
    assert not mask(1.0).any()
