"""Shows one of GDStep's holes, named by the argument. Exits 1 if the hole is open."""

import math
import sys
import warnings
from collections.abc import Iterable

import torch
from estimator import Training

import harness

arm = harness.start()


def count_spoiled(tensors: Iterable[torch.Tensor]) -> tuple[int, int]:
    spoiled = [not tensor.isfinite().all() for tensor in tensors]
    return sum(spoiled), len(spoiled)


def nan_gradient() -> bool:
    training = Training(arm, clip=None)
    theta, images = training.batch()
    # A distance of exactly zero: its value is fine, and the slope of its square root is not.
    features = training.estimator.embedding(images)
    distance = (features[0] - features[0].detach()).square().sum().sqrt()
    loss = training.step(training.loss(theta, images) + distance)
    spoiled, total = count_spoiled(training.estimator.parameters())
    print(f"after a {'finite' if loss.isfinite() else 'non-finite'} loss, ", end="")
    print(f"{spoiled} of {total} weight tensors hold NaN")
    return spoiled > 0


def batch_norm() -> bool:
    training = Training(arm)
    for step in range(4):
        theta, images = training.batch()
        if step == 1:
            images[0, 0, 16, 16] = math.nan
        training.step(training.loss(theta, images))
    buffers = training.estimator.named_buffers()
    spoiled, total = count_spoiled(buffer for name, buffer in buffers if ".running_" in name)
    print(f"after one NaN pixel, {spoiled} of {total} BatchNorm statistics hold NaN")
    return spoiled > 0 or not training.estimator.eval()(*training.batch()).isfinite().all()


def silent_stall() -> bool:
    training = Training(arm)
    theta, images = training.batch(size=2)
    with warnings.catch_warnings(record=True) as heard:
        try:
            for _ in range(300):
                training.step(training.loss(theta, images / 0))
        except FloatingPointError as error:
            print(f"FloatingPointError: {error}")
            return False
    if not heard and harness.optimizer_steps(training.optimizer) == 0:
        print("300 steps in a row were skipped without a word")
    return True


def count_syncs(training: Training) -> int:
    training.step(training.loss(*training.batch()))
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        for _ in range(100):
            loss = training.loss(*training.batch())
            torch.cuda.set_sync_debug_mode("warn")
            training.step(loss)
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in heard)


def host_syncs() -> bool:
    plain, fused = count_syncs(Training(arm)), count_syncs(Training(arm, fused=True))
    print(f"host syncs in 100 steps: {plain} with AdamW, {fused} with fused AdamW")
    return plain > 100


holes = {
    "nan-gradient": nan_gradient,
    "batch-norm": batch_norm,
    "silent-stall": silent_stall,
    "host-syncs": host_syncs,
}
sys.exit(int(holes[sys.argv[1]]()))
