"""What makes the step faster on a GPU leaves its result as it was."""

import copy

import pytest
import torch

from fixed_scripts.common.ranks import Ranks
from fixed_scripts.maisi import config, group_norm, replay, training

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch", [1, 3])
def test_the_wide_group_norm_equals_torchs(device, batch):
    torch.manual_seed(0)
    plain = torch.nn.GroupNorm(2, 4, eps=1e-6, device=device)
    for weight in plain.parameters():
        torch.nn.init.normal_(weight)
    group_norm.speed_up(wide := copy.deepcopy(plain))
    x = (3 + torch.randn(batch, 4, 32, 32, 16, device=device)).requires_grad_()
    upstream = torch.randn_like(x)
    assert "Normalise" in wide(x).grad_fn.name()

    def results(norm):
        y = norm(x)
        return y, torch.autograd.grad(y, [x, *norm.parameters()], upstream), norm.state_dict()

    torch.testing.assert_close(results(wide), results(plain), atol=1e-3, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("amp", [True, False])
def test_graphs_of_several_shapes_give_the_eager_losses_and_gradients(job, amp, caplog):
    def train(eager):
        torch.manual_seed(0)
        settings = config.load(job.files, on_gpu=True)
        unet, layout = training.build_unet(settings)
        scheduler, ranks = training.build_scheduler(settings), Ranks(torch.device("cuda", 0))
        run = training.Training(unet, scheduler, ranks, lr=1e-4, steps=99, amp=amp, eager=eager)
        run.scaler = torch.amp.GradScaler("cuda", 256.0, growth_interval=3, enabled=amp)
        conditions = {key: torch.ones(1, size) for key, size in layout.conditions.items()}
        losses = [
            run.take_step({"image": torch.randn(1, 4, size, size, size), **conditions})
            for size in (4, 8, 4, 8, 8, 4, 4, 8)
        ]
        return torch.stack(losses), torch.cat([w.grad.flatten() for w in unet.parameters()])

    with caplog.at_level("INFO", "training"):
        (losses, gradients), (expected_losses, expected) = train(False), train(True)
    assert caplog.text.count("run as a CUDA graph") == 2
    torch.testing.assert_close(losses, expected_losses, atol=1e-3, rtol=0)
    assert (gradients - expected).norm() < 0.05 * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("sync", [lambda x: x.sum().item(), lambda _: torch.cuda.synchronize()])
def test_work_that_cannot_be_captured_goes_on_eagerly(sync, caplog):
    def work(inputs):
        doubled = 2 * inputs["x"]
        sync(doubled)
        return doubled + 0 * torch.rand_like(doubled)

    step = replay.Replay(work, torch.device("cuda", 0))
    results = [step({"x": torch.full((1,), float(n), device="cuda")}).item() for n in range(4)]
    assert results == [0, 2, 4, 6]
    assert caplog.text.count("without CUDA graphs") == 1


@pytest.mark.gpu
def test_graphs_give_way_to_a_batch_that_needs_their_memory(caplog):
    def work(inputs):
        return torch.ones(2**28, device="cuda").mean() * inputs["x"].sum()

    step = replay.Replay(work, torch.device("cuda", 0))
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 1.5 * 2**30) / total)
    try:
        results = [step({"x": torch.ones(n, device="cuda")}).item() for n in (1, 1, 2, 1)]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert results == [1, 1, 2, 1]
    assert "needs their memory" in caplog.text
