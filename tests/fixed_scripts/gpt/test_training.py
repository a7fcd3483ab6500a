"""pretrain_gpt computes what megatron-core's GPTModel does, and resumes exactly."""

import math
import os
import random
import re
import signal

import pytest
import torch

import gpt_job
from fixed_scripts.common.errors import InputError, TrainingError
from fixed_scripts.common.ranks import Ranks
from fixed_scripts.gpt import passes, training
from fixed_scripts.gpt.loss_scale import LossScale
from gpt_job import MODULE, NO_DROPOUT, Job
from processes import children_of, finish, forking_torchrun, torchrun
from tensors import assert_identical
from toy import wait_until

pytestmark = pytest.mark.usefixtures("no_process_group_after")


@pytest.fixture
def job(tmp_path, caplog):
    caplog.set_level("INFO", "training")
    return Job(tmp_path)


@pytest.mark.parametrize("recompute", [False, True])
def test_the_passes_give_gptmodels_loss_and_gradients(megatron_device, monkeypatch, recompute):
    monkeypatch.setattr(passes, "LOSS_ROWS", 16)
    network, tokens = gpt_job.tiny_model().to(megatron_device), gpt_job.tokens(megatron_device)
    gpt_job.assert_passes_match_megatron(network, tokens, recompute=recompute, compiled=False)


def test_a_step_is_adamw_on_the_clipped_mean_gradient(megatron_device, job):
    args = job.arguments(*NO_DROPOUT, "--micro-batch-size", 1, "--lr-warmup-iters", 0)
    args.adam_eps, args.clip_grad = 0.01, 0.1  # or Adam's first step hides the gradient's size
    ours, theirs = (gpt_job.tiny_model().to(megatron_device) for _ in range(2))
    tokens = gpt_job.tokens(megatron_device)
    loss = training.Training(ours, args, Ranks(tokens.device)).take_step(tokens)

    losses, _ = gpt_job.megatron_step(theirs, tokens)
    weights = list(theirs.parameters())
    torch._foreach_div_([weight.grad for weight in weights], losses.numel())
    assert torch.nn.utils.clip_grad_norm_(weights, 0.1) > 0.1
    groups = [{"params": [w], "weight_decay": 0.01 * (w.dim() > 1)} for w in weights]
    torch.optim.AdamW(groups, lr=0.003, eps=0.01).step()
    assert loss == pytest.approx(losses.mean().item())
    torch.testing.assert_close(list(ours.parameters()), weights, atol=2e-7, rtol=0)


def test_the_reports_flags_give_its_model(job):
    report = """
        --num-layers 12 --hidden-size 768 --num-attention-heads 12 --seq-length 1024
        --max-position-embeddings 1024 --micro-batch-size 32 --global-batch-size 512
        --train-iters 10000 --lr-decay-iters 10000 --lr 0.00015 --min-lr 0.00001
        --lr-decay-style cosine --lr-warmup-fraction 0.01 --clip-grad 1.0 --init-method-std 0.01
        --make-vocab-size-divisible-by 1024 --split 969,30,1 --fp16 --DDP-impl local
        --save-interval 2000 --eval-iters 100 --log-interval 100 --eval-interval 1000
    """
    args = job.arguments("--lr-warmup-iters", 0, *report.split())
    network = gpt_job.model.build(args, 51200, perform_initialization=False)
    assert sum(weight.numel() for weight in network.parameters()) == 125_164_032


def test_the_loss_scale_halves_after_its_hysteresis_and_doubles_after_its_window():
    scale, values = LossScale(8, least=2, window=2, hysteresis=2), []
    for overflowed in (1, 1, 1, 1, 0, 0, 1, 0, 1):
        scale.update(overflowed=bool(overflowed))
        values.append(scale.value)
    assert values == [8, 4, 2, 2, 2, 4, 4, 4, 2]


def test_a_diverged_run_stops_and_keeps_its_weights_finite(job):
    with pytest.raises(TrainingError, match="not finite"):
        job.train("--lr", 1e18, "--clip-grad", 0, "--train-iters", 40, "--save-interval", 1)
    assert all(w.isfinite().all() for w in job.result()["model"].values() if w is not None)


def test_the_folder_is_megatrons_and_keeps_the_interval_saves(job):
    job.train("--train-iters", 9, "--save-interval", 3, "--checkpoint-seconds", 1e-9)
    assert [path.parents[1].name for path in job.checkpoints()] == [
        f"iter_{step:07}" for step in (3, 6, 8, 9)
    ]
    assert (job.saves / "latest_checkpointed_iteration.txt").read_text() == "9"


def test_load_goes_on_from_another_folder_and_leaves_it_alone(job, tmp_path):
    expected = job.train("--save-interval", 2)
    (job.saves / "latest_checkpointed_iteration.txt").write_bytes(b"\xef\xbb\xbf2\r\n")
    before = {path: path.stat().st_mtime_ns for path in job.saves.rglob("*")}
    other = Job(tmp_path / "other")
    assert_identical(other.train("--load", job.saves), expected)
    assert before == {path: path.stat().st_mtime_ns for path in job.saves.rglob("*")}
    with pytest.raises(InputError, match=r"latest_checkpointed_iteration\.txt \(--load\)"):
        Job(tmp_path / "third").train("--load", tmp_path / "nowhere")


def test_a_damaged_checkpoint_falls_back_and_another_configuration_is_named(job, caplog):
    expected = job.train("--save-interval", 2)
    job.checkpoints()[-1].write_bytes(b"cut short")
    assert_identical(job.train("--save-interval", 2), expected)
    assert "falling back to iter_0000004" in caplog.text
    with pytest.raises(InputError, match="--hidden-dropout"):
        job.train("--hidden-dropout", 0.2)


def test_the_micro_batch_and_recomputation_change_nothing(job, tmp_path):
    expected = job.train()
    for kind in ("selective", "full"):
        assert_identical(Job(tmp_path / kind).train("--recompute-granularity", kind), expected)
    small, large = (
        Job(tmp_path / f"b{size}").train(*NO_DROPOUT, "--micro-batch-size", size)["optimizer"]
        for size in (1, 8)
    )
    torch.testing.assert_close(small, large, atol=1e-5, rtol=0)


def test_recompute_activations_drops_the_attention_scores_and_nothing_else(job):
    def widths_kept(*flags):
        """Of the activations saved for the backward pass. Only scores are 12 wide."""
        run = training.Training(
            gpt_job.model.build(args := job.arguments(*flags), gpt_job.ROWS),
            *(args, Ranks(torch.device("cpu"))),
        )
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            run.take_step(gpt_job.tokens())
        return {t.size(-1) for t in kept if t.dim() > 2} & {12, args.ffn_hidden_size}

    assert widths_kept() == {12, 128}
    assert widths_kept("--recompute-activations") == {128}
    assert widths_kept("--recompute-granularity", "full") == set()


@pytest.mark.parametrize(
    "message",
    [
        "CUDA out of memory. Tried to allocate 768.00 MiB",
        'handle_0 INTERNAL ASSERT FAILED at "../c10/cuda/driver_api.cpp":15, please report a bug',
        'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp":1154',
        "NVML_SUCCESS == DriverAPI::get()->nvmlInit_v2_() INTERNAL ASSERT FAILED at",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_out_of_memory_is_named_with_a_micro_batch_that_fits(job, monkeypatch, message):
    backward = passes.Passes.backward

    def within_three_rows(self, tokens, factor):
        if len(tokens) > 3:
            raise RuntimeError(message)
        return backward(self, tokens, factor)

    monkeypatch.setattr(passes.Passes, "backward", within_three_rows)
    with pytest.raises(TrainingError, match=r"^out of memory.*size 2 --global-batch-size 8,"):
        job.train("--micro-batch-size", 8)


def test_without_a_compiler_it_goes_on_uncompiled(job, monkeypatch, caplog):
    def broken(*_):
        raise OSError("no compiler")

    monkeypatch.setattr(passes, "_compile", lambda f: torch.compile(f, backend=broken))
    run = training.Training(gpt_job.tiny_model(), job.arguments(), Ranks(torch.device("cpu")))
    run.passes.compiles_layers = run.passes.compiles_loss = True
    assert all(math.isfinite(run.take_step(gpt_job.tokens())) for _ in range(2))
    assert caplog.text.count("going on uncompiled") == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags", ["--fp16 --use-flash-attn", "--bf16 --recompute-granularity full"]
)
def test_on_a_gpu_it_learns_and_resumes(job, caplog, flags):
    flags = [*flags.split(), "--hidden-size", 128, "--lr-decay-iters", 60]
    try:
        job.train(*flags, "--train-iters", 30, device="cuda:0")
        job.train(*flags, "--train-iters", 60, device="cuda:0")
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)
    first, second = map(float, re.findall(r"validation loss.*?value: (\S+)", caplog.text))
    assert second < first < 4
    assert "resumed from" in caplog.text
    assert "uncompiled" not in caplog.text


def test_the_demo_learns(tmp_path):
    status, log = finish([*MODULE, "--demo"], tmp_path / "log.txt", cwd=tmp_path, cold=True)
    assert status == 0, log
    assert float(re.findall(r"test loss.*?value: (\S+)", log)[0]) < 2
    assert all("[ INFO](training)" in line for line in log.splitlines()), log


@pytest.mark.registry
def test_two_ranks_train_as_one_does(job, tmp_path):
    """Its ranks start cold, as the manual's command starts them."""
    two = Job(tmp_path / "two")
    status, log = two.finish(*NO_DROPOUT, entry=torchrun(entry=MODULE))
    assert status == 0, log
    expected = job.train(*NO_DROPOUT)["optimizer"]
    torch.testing.assert_close(two.result()["optimizer"], expected, atol=1e-5, rtol=0)


@pytest.mark.registry
def test_two_ranks_that_are_killed_resume_exactly(tmp_path):
    kills, flags = 3, ("--train-iters", 120, "--eval-interval", 20, "--log-interval", 1)
    unbroken, job = Job(tmp_path / "unbroken"), Job(tmp_path / "killed")
    status, log = unbroken.finish(*flags, entry=forking_torchrun(entry=MODULE))
    assert status == 0, log

    chance, launch = random.Random(0), forking_torchrun(f"--max-restarts={kills}", entry=MODULE)
    with job.running(*flags, "--checkpoint-seconds", 0.05, entry=launch) as launcher:
        for kill in range(1, kills + 1):
            line = f"iteration {20 * kill + chance.randrange(10):8}/"
            wait_until(lambda line=line: line in job.log.read_text(), 240)
            os.kill(chance.choice(children_of(launcher)), signal.SIGKILL)
        assert launcher.wait(240) == 0, job.log.read_text()[-3000:]
    assert job.log.read_text().count("resumed from") == kills
    assert_identical(job.result(), unbroken.result())


@pytest.mark.parametrize("clip", [0.0, 0.1])
def test_a_fused_adam_that_is_queued_early_clips_and_skips_the_same(megatron_device, job, clip):
    args = job.arguments(*NO_DROPOUT, "--lr-warmup-iters", 0)
    args.adam_eps, args.clip_grad = 0.01, clip
    tokens, states = gpt_job.tokens(megatron_device), []
    for fused in (True, False):
        run = training.Training(gpt_job.tiny_model(), args, Ranks(tokens.device))
        run.optimizer = training.adam(list(run.model.parameters()), args, fused=fused)
        run.schedule = training.schedule(run.optimizer, args)
        for scale in (8.0, 1e38, 8.0):
            run.scale = LossScale(scale, 1.0, math.inf, 1)
            run.take_step(tokens)
        assert run.skipped == 1
        states.append(run.state_dict())
    torch.testing.assert_close(*states, atol=1e-6, rtol=1e-4, check_device=False)
