"""Trains until the masked-LM collator draws the id that the embedding table lacks."""

import math
import re

import dna

import harness

# The draw comes once in 35 steps on average, whatever the random generator.
STEPS = 400

arm = harness.start()
model = dna.make_model(rows=len(dna.VOCABULARY), layers=2, width=32, heads=2)
try:
    dna.make_trainer(model, batch=16, length=32, steps=STEPS).train()
except ValueError as refusal:
    print(f"{type(refusal).__name__}: {refusal}")
    remedy = re.search(r"resize_token_embeddings\((\d+)\)", str(refusal))
    if remedy is None:
        raise
    # Doing as the message says, in this process, also shows that a CUDA context has survived.
    model.resize_token_embeddings(int(remedy[1]))
    result = dna.make_trainer(model, batch=16, length=32, steps=STEPS).train()
    if result.global_step != STEPS or not math.isfinite(result.training_loss):
        raise SystemExit(f"the remedy did not work: {result}") from None
    print(f"trained to the end after the remedy, in the same process, on {model.device.type}")
