"""Whole steps of GPT-2, at a size that the host bounds or at one that the GPU does."""

import gc
from collections.abc import Callable

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import harness

BATCHES = {"host-bound": (1, 64), "gpu-bound": (16, 1024)}


def measure(
    arm: harness.Arm,
    bound: str,
    prepare: Callable[[torch.nn.Module], object],
    *,
    fused: bool = True,
) -> None:
    on_gpu, (rows, length) = arm.device.type == "cuda", BATCHES[bound]
    sizes = {} if on_gpu else {"n_layer": 4, "n_embd": 128, "n_head": 4, "vocab_size": 2048}
    config = GPT2Config(use_cache=False, **sizes)
    torch.manual_seed(0)
    with arm.device:
        model = GPT2LMHeadModel(config)
        ids = torch.randint(config.vocab_size, (rows, length))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=fused or None)
    prepare(model)
    clock = harness.Clock(
        arm,
        workload=f"GPT-2, {config.n_layer} layers of {config.n_embd}, batch {rows} × {length}, "
        f"{'bf16' if on_gpu else 'fp32'}, {'fused' if fused else 'default'} AdamW",
        unit="tokens",
        items_per_step=rows * length,
        steps_per_block=3 if on_gpu else 1,
        warm_up_steps=5,
        steps_taken=lambda: harness.optimizer_steps(optimizer),
        needs_whole_gpu=bound == "gpu-bound",
    )
    gc.freeze()  # one walk over all that was imported would take as long as ten steps
    running = True
    while running:
        with torch.autocast(arm.device.type, torch.bfloat16, enabled=on_gpu):
            loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        running = clock.tick(loss.detach())
