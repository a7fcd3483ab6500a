"""Whole training steps. With an argument, the original arm uses upstream's workaround, --no_amp."""

import sys

import workload

import harness

arm = harness.start()
compare_precisions = sys.argv[1:] == ["original-without-amp"]
amp = arm.patched or not compare_precisions
training, batch, description = workload.make(arm.device, amp=amp)
clock = harness.Clock(
    arm,
    workload=f"{description}, {'AMP against --no_amp' if compare_precisions else 'AMP'}",
    unit="latents",
    items_per_step=1,
    steps_per_block=2,
    warm_up_steps=4,
    steps_taken=lambda: harness.optimizer_steps(training.optimizer),
)
while clock.tick(training.take_step(batch)):
    pass
