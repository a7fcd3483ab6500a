"""Uses monai's flash attention and exits. The original dies after its last line."""

import exit_race
import torch
from monai.networks.blocks.selfattention import SABlock

import harness

arm = harness.start()
plan_cache = exit_race.compile_plan_cache()
SABlock(hidden_size=8, num_heads=2)  # its first use imports einops, and every run would pay for it

harness.fork_runs(arm)
with torch.no_grad():
    SABlock(hidden_size=8, num_heads=2, use_flash_attention=True)(torch.ones(1, 4, 8))
exit_race.attend(plan_cache, arm.assets["nvrtc"])
print("training finished")
