"""GPTModel's loss and gradients are the original's, with far less kept for backward."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from megatron.core.fusions import chunked_loss

import gpt_job
from maisi_job import CPU_ONLY, torchrun


def with_logits(network):
    """A hook on the output layer makes the model take its original path."""
    network.output_layer.register_forward_hook(lambda *_: None)
    return network


def kept_logits(network, tokens):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: shapes.append(tensor.shape) or tensor, lambda tensor: tensor
    ):
        gpt_job.megatron_step(network, tokens)
    return (12, 3, gpt_job.ROWS) in shapes


@pytest.mark.parametrize("rows_per_chunk", [1, 8, 4096])
def test_losses_and_gradients_match(megatron_device, monkeypatch, rows_per_chunk):
    monkeypatch.setattr(chunked_loss, "LOGITS_PER_CHUNK", rows_per_chunk * gpt_job.ROWS)
    network, tokens = gpt_job.tiny_model().to(megatron_device), gpt_job.tokens(megatron_device)
    tokens[0, -1] = -100  # the original takes such a label for one of another rank
    actual = gpt_job.megatron_step(network, tokens)
    expected = gpt_job.megatron_step(with_logits(network), tokens)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


def test_the_logits_are_kept_only_for_a_hook(megatron_device):
    network, tokens = gpt_job.tiny_model(), gpt_job.tokens(megatron_device)
    for layer in network.to(megatron_device).decoder.layers:
        layer.mlp.forward = lambda x, **_: (x, None)  # its width is that of the vocabulary
        layer.mlp.linear_fc1 = layer.mlp.linear_fc2 = None
    assert not kept_logits(network, tokens)
    assert kept_logits(with_logits(network), tokens)


def test_a_models_own_loss_is_still_called(megatron_device):
    network, tokens = gpt_job.tiny_model().to(megatron_device), gpt_job.tokens(megatron_device)
    network.compute_language_model_loss = lambda _, logits: 0 * logits.sum() + 7
    assert gpt_job.megatron_step(network, tokens)[0].item() == 7


@pytest.mark.registry
def test_two_tensor_parallel_ranks_match_the_unpatched_release(
    tmp_path, patched_env, original_tree
):
    script = str(Path(__file__).with_name("two_rank_gpt.py"))
    original = os.environ | {"PYTHONPATH": str(original_tree("megatron-core"))}
    for name, env in (("original", original), ("chunked", patched_env)):
        done = subprocess.run(
            [sys.executable, *torchrun(entry=[script]), tmp_path / name],
            env=env | CPU_ONLY | {"TORCHDYNAMO_DISABLE": "1"},
            capture_output=True,
            text=True,
            check=False,
        )
        assert (done.returncode, done.stdout.count(name)) == (0, 2), done.stderr
    for rank in range(2):
        results = [torch.load(tmp_path / f"{name}{rank}.pt") for name in ("chunked", "original")]
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
