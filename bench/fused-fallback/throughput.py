"""GPT-2's MLP blocks with the compiled fusions, which are the ones that the patch wraps."""

import torch
from layers import configure
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from torch import Tensor

import harness

arm = harness.start()
config = configure(768, bias_activation_fusion=True, params_dtype=torch.bfloat16)
parts = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
blocks = torch.nn.ModuleList(MLP(config, parts, ffn_hidden_size=3072) for _ in range(4))
optimizer = torch.optim.AdamW(blocks.to(arm.device).parameters(), lr=1e-5, fused=True)
on_gpu = arm.device.type == "cuda"
inputs = torch.randn(1024 if on_gpu else 1, 32, 768, device=arm.device, dtype=torch.bfloat16)


def step() -> Tensor:
    x = inputs
    for block in blocks:
        x = get_bias_dropout_add(training=True, fused=True)(block(x), x, 0.1)
    loss = x.float().square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


clock = harness.Clock(
    arm,
    workload="4 MLP blocks of GPT-2 125M, bf16, with fused bias-GELU and bias-dropout-add",
    unit="tokens",
    items_per_step=inputs[..., 0].numel(),
    steps_per_block=5,
    warm_up_steps=5,
    steps_taken=lambda: harness.optimizer_steps(optimizer),
)
while clock.tick(step()):
    pass
