"""Whole steps. With an argument, the original arm is upstream's --no_amp: eager float32."""

import sys

import workload

import harness

arm = harness.start()
compare_precisions = sys.argv[1:] == ["original-without-amp"]
workaround = compare_precisions and not arm.patched
training, batch, description = workload.make(arm.device, workaround=workaround)
clock = harness.Clock(
    arm,
    workload=f"{description}, {'AMP against eager --no_amp' if compare_precisions else 'AMP'}",
    unit="latents",
    items_per_step=1,
    steps_per_block=2,
    warm_up_steps=4,
    steps_taken=lambda: harness.optimizer_steps(training.optimizer),
)
while clock.tick(training.take_step(batch)):
    pass
