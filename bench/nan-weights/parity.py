"""Runs that the original ends with finite weights, though some pass through NaN or infinity.

A step must still run if only the norm overflows, or if `on_pre_optimizer_step` mends the gradients.
"""

import contextlib
import math
import os
from typing import Any
from unittest import mock

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a forked process cannot use CUDA

import peft
import torch
import transformers as tf
from workload import InOrder, make_model, make_rows, make_trainer, on_two_ranks

import harness

arm = harness.start()
torch.set_num_threads(1)


class Mending(tf.TrainerCallback):  # type: ignore[misc]
    def on_pre_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
        for parameter in model.parameters():
            parameter.grad.nan_to_num_(0, 0, 0)


class HugeGradient(InOrder):
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        loss = super().training_step(*args, **kwargs)
        if self.state.global_step == 2:
            self.model.classifier.weight.grad.fill_(3e38)
        return loss


class HeadOnly(InOrder):
    """Its optimizer leaves out a layer, whose gradient is NaN."""

    def create_optimizer(self, *_: Any) -> Any:
        self.model.bert.pooler.dense.bias.register_hook(lambda gradient: gradient * math.nan)
        self.optimizer = torch.optim.SGD(self.model.classifier.parameters(), lr=0.1)
        return self.optimizer

    def _get_grad_norm(self, model: Any, *_: Any, **__: Any) -> Any:
        # Before 1.16, accelerate measures by clipping to infinity, which spreads the NaN.
        return torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])


class NoNorm(InOrder):
    def _get_grad_norm(self, *_: Any, **__: Any) -> None:
        return None


def outcome(
    model: Any = None, rows: Any = None, callback: Any = None, scaler: Any = None, **options: Any
) -> dict[str, Any]:
    trainer = make_trainer(model or make_model(dropout=0.1), rows or make_rows(8), **options)
    trainer.remove_callback(tf.PrinterCallback)
    if callback:
        trainer.add_callback(callback)
    if scaler:
        trainer.accelerator.scaler = scaler
    with contextlib.ExitStack() as stack:
        if arm.patched:
            from transformers import trainer_nonfinite as patch

            spy = mock.patch.object(patch, "_any_not_finite", wraps=patch._any_not_finite)
            checks = stack.enter_context(spy)
        trainer.train()
    if arm.patched and (checks.call_count >= trainer.state.global_step) == bool(scaler):
        raise AssertionError("each step must be checked, unless there is a scaler")
    weights = trainer.model.state_dict()
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise AssertionError("this is no valid run")
    return {
        "logs": trainer.state.log_history[:-1],
        "weights": weights,
        "optimizer": trainer.optimizer.state_dict()["state"],
        "scheduler": trainer.lr_scheduler.last_epoch,
        "attributes": [" ".join(sorted(vars(each))) for each in (trainer, trainer.state)],
    }


def with_a_nan_label() -> list[Any]:
    rows = make_rows(8)
    rows[2]["labels"] = math.nan
    return rows


def sparse() -> Any:
    model = make_model()
    model.get_input_embeddings().sparse = True
    return model


with harness.parity(arm, "two ranks of DDP") as record:
    record(ranks=on_two_ranks(lambda: outcome(gradient_accumulation_steps=2)))

lora = peft.LoraConfig(r=2, target_modules=["query"], task_type="SEQ_CLS")
SET_UPS: dict[str, Any] = {
    "fp32": outcome,
    "no clipping": lambda: outcome(max_grad_norm=0),
    "accumulation": lambda: outcome(gradient_accumulation_steps=3),
    "no NaN filter": lambda: outcome(logging_nan_inf_filter=False),
    "Adafactor": lambda: outcome(optim="adafactor"),
    "LoRA": lambda: outcome(peft.get_peft_model(make_model(), lora)),
    "a norm that overflows": lambda: outcome(kind=HugeGradient),
    "a callback mends the gradients": lambda: outcome(rows=with_a_nan_label(), callback=Mending),
    "NaN outside the optimizer": lambda: outcome(kind=HeadOnly, max_grad_norm=0),
    "sparse, with no norm": lambda: outcome(sparse(), kind=NoNorm, max_grad_norm=0, optim="sgd"),
    "a scaler skips": lambda: outcome(rows=with_a_nan_label(), scaler=torch.amp.GradScaler("cpu")),
    "bf16": lambda: outcome(bf16=True),
}
for name, run in SET_UPS.items():
    with harness.parity(arm, name) as record:
        record(**run())
