"""Eager steps through both patched attention blocks. Every arm runs this same loop."""

import pin
import torch
from monai.networks.blocks.transformerblock import TransformerBlock

import harness

arm = harness.start()
on_gpu = arm.device.type == "cuda"
# MAISI's widest attention on a 64³ latent: 16³ tokens, with heads of 32 channels.
depth, batch, tokens, width = (4, 4, 16**3, 256) if on_gpu else (1, 2, 64, 32)

torch.manual_seed(0)
options = {"with_cross_attention": True, "use_flash_attention": True}
blocks = torch.nn.ModuleList(
    TransformerBlock(width, 4 * width, width // 32, **options) for _ in range(depth)
).to(arm.device)
pin.require_armed(arm)
optimizer = torch.optim.Adam(blocks.parameters(), lr=1e-4)
latents, context, target = torch.randn(3, batch, tokens, width, device=arm.device)


def take_step() -> torch.Tensor:
    x = latents
    with torch.autocast(arm.device.type, torch.bfloat16, enabled=on_gpu):
        for block in blocks:
            x = block(x, context)
    loss = torch.nn.functional.l1_loss(x.float(), target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


clock = harness.Clock(
    arm,
    workload=f"{depth} blocks of self- and cross-attention, {batch} × {tokens} tokens, eager AMP",
    unit="latents",
    items_per_step=batch,
    steps_per_block=3,
    warm_up_steps=6,
    steps_taken=lambda: harness.optimizer_steps(optimizer),
)
while clock.tick(take_step()):
    pass
