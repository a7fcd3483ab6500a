"""Run under torchrun: saves each rank's losses and gradients under tensor parallelism."""

import contextlib
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state

sys.path.append(str(Path(__file__).parents[1]))
import gpt_job
import megatron_on_cpu

with contextlib.suppress(ImportError):  # the original has no such module
    from megatron.core.fusions import chunked_loss

    chunked_loss.LOGITS_PER_CHUNK = 8 * gpt_job.ROWS // 2

dist.init_process_group("gloo")
parallel_state.initialize_model_parallel(2, create_gloo_process_groups=False)
megatron_on_cpu.prepare(pytest.MonkeyPatch())
model, tokens = gpt_job.tiny_model(tensor_model_parallel_size=2), gpt_job.tokens()
results = {"whole model": gpt_job.megatron_step(model, tokens)}

# torch's layer norm refuses sequence parallelism, so only the head has it.
model.zero_grad()
model.output_layer.sequence_parallel, model.output_layer.allreduce_dgrad = True, False
hidden = torch.randn(2, 6, len(tokens), 32)[dist.get_rank()].requires_grad_()
losses = model._postprocess(hidden, None, None, tokens[:, 1:], None, None, None)
losses.square().sum().backward()
results["sequence parallel"] = losses, hidden.grad, model.embedding.word_embeddings.weight.grad

torch.save(results, f"{sys.argv[1]}{dist.get_rank()}.pt")
print("chunked" if "chunked_loss" in dir() else "original")
dist.destroy_process_group()
