"""megatron-core's own GPTModel, at the report's size, in 24 GiB."""

import torch
from workload import Workload, cap_memory

import harness

STEPS = 8

arm = harness.start()
cap_memory(24)
workload = Workload("megatron", arm.device)
losses = [workload.step() for _ in range(STEPS)]
if not (losses[-1] < losses[0] and harness.optimizer_steps(workload.trainer.optimizer) == STEPS):
    raise SystemExit(f"it did not learn: {losses}")
peak = torch.cuda.max_memory_allocated() / 2**30
print(f"trained from loss {losses[0]:.3f} to {losses[-1]:.3f} in {peak:.1f} GiB")
