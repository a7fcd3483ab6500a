"""Lets megatron-core's own forward run without a GPU. None of its arithmetic is replaced."""

import contextlib

import torch


def install(monkeypatch):
    from megatron.core.fusions import fused_softmax
    from megatron.core.tensor_parallel import random

    def causal_mask(length):
        return torch.ones(length, length, dtype=torch.bool).triu(1)

    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
    monkeypatch.setattr(random.CudaRNGStatesTracker, "fork", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(fused_softmax, "get_default_causal_mask", causal_mask)
