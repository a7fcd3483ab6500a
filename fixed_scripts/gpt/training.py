"""The model, its optimizer and one step of training."""

import argparse
import logging
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch import Tensor
from torch._dynamo import exc as compiler

from fixed_scripts.common import gradients
from fixed_scripts.common.errors import TrainingError, first_line
from fixed_scripts.common.ranks import Ranks
from fixed_scripts.gpt import memory
from fixed_scripts.gpt.loss_scale import LossScale
from fixed_scripts.gpt.passes import Passes
from fixed_scripts.gpt.recompute import RecomputedAttention

MAX_SKIPS = 10

logger = logging.getLogger("training")

# From torch 2.7, a missing Triton is a sibling of BackendCompilerFailed under this class.
_COMPILER_FAILURE = getattr(compiler, "ShortenTraceback", compiler.BackendCompilerFailed)


class Training:
    def __init__(self, model: Any, args: argparse.Namespace, ranks: Ranks) -> None:
        on_gpu = ranks.device.type == "cuda"
        self.dtype = torch.float32
        if on_gpu and (args.fp16 or args.bf16):
            self.dtype = torch.float16 if args.fp16 else torch.bfloat16
        self.model = model.to(ranks.device)
        whole_layers = args.recompute_granularity == "full"
        self.passes = Passes(model, self.dtype, recompute=whole_layers, compiled=on_gpu)
        self._recomputes_attention = args.recompute_granularity == "selective" and not on_gpu
        self.scale = LossScale(1.0, 1.0, math.inf, 1)
        if self.dtype == torch.float16:
            self.scale = LossScale(
                args.initial_loss_scale,
                args.min_loss_scale,
                args.loss_scale_window,
                args.hysteresis,
            )
        self.step = 0
        self.skipped = 0
        self.gradient_norm = math.nan
        self._skips_in_a_row = 0
        self._args, self._ranks = args, ranks

        weights = list(model.parameters())
        ranks.broadcast(weights)
        self._gradients = gradients.attach_flat(weights)
        self.optimizer = adam(weights, args, fused=on_gpu)
        self.schedule = schedule(self.optimizer, args)

    def take_step(self, tokens: Tensor) -> float:
        """`tokens` is this rank's share of the global batch. Gives the mean loss of the whole."""
        loss = self._mean(self._compiled_if_possible(self._accumulate, tokens), tokens)
        if self._ranks.size > 1:
            dist.all_reduce(self._gradients)
        # By rows: one long sum in float32 loses digits on the CPU.
        norms = [row.norm() for row in self._gradients.split(2**30 if loss.is_cuda else 2**20)]
        measured = torch.stack([loss, torch.stack(norms).norm()])
        limit, fused = self._args.clip_grad or math.inf, self.optimizer.defaults["fused"]
        if fused:
            self._queue_update(measured, limit)
        value, norm = measured.tolist()
        self.gradient_norm = norm / self.scale.value

        overflowed = not math.isfinite(value + norm)
        if not (overflowed or fused):
            self._gradients.mul_(min(1.0, limit / (self.gradient_norm + 1e-6)) / self.scale.value)
            self.optimizer.step()
        if not overflowed:
            self.schedule.step(self._args.global_batch_size)
        self._note(overflowed=overflowed)
        return float(value)

    def _queue_update(self, measured: Tensor, limit: float) -> None:
        """Before the host waits. As for a GradScaler, fused Adam divides and skips by itself."""
        excess = (measured[1] / self.scale.value + 1e-6) / limit
        vars(self.optimizer).update(
            grad_scale=excess.clamp(min=1) * self.scale.value,
            found_inf=(~measured.isfinite().all()).float(),
        )
        self.optimizer.step()

    def dry_run(self, tokens: Tensor, micro_batch: int) -> None:
        """Forward and backward on this rank alone. The weights stay as they are."""
        self._compiled_if_possible(lambda rows: self._accumulate(rows, micro_batch), tokens).item()

    def evaluate(self, tokens: Tensor) -> float:
        def total(tokens: Tensor) -> Tensor:
            return torch.stack([*map(self.passes.loss, self._micro_batches(tokens))]).sum()

        return self._mean(self._compiled_if_possible(total, tokens), tokens).item()

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "skipped": self.skipped,
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict()["state"],
            "scheduled_samples": self.schedule.num_steps,
            "loss_scale": asdict(self.scale),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.skipped = state["step"], state["skipped"]
        self.model.load_state_dict(state["model"])
        # In place: loading would need the memory of both states at once.
        for index, moments in self.optimizer.state_dict()["state"].items():
            for name, tensor in moments.items():
                tensor.copy_(state["optimizer"][index][name])
        self.schedule.step(state["scheduled_samples"] - self.schedule.num_steps)
        self.scale = LossScale(**state["loss_scale"])

    def _accumulate(self, tokens: Tensor, micro_batch: int = 0) -> Tensor:
        parts = self._micro_batches(tokens, micro_batch)  # first, since the copy waits for the GPU
        self._gradients.zero_()
        factor = self._gradients.new_full((), self.scale.value / self._labels(tokens))
        with RecomputedAttention() if self._recomputes_attention else nullcontext():
            return torch.stack([self.passes.backward(part, factor) for part in parts]).sum()

    def _micro_batches(self, tokens: Tensor, size: int = 0) -> tuple[Tensor, ...]:
        return torch.split(tokens.to(self._ranks.device), size or self._args.micro_batch_size)

    def _labels(self, tokens: Tensor) -> int:
        return tokens[:, 1:].numel() * self._ranks.size

    def _mean(self, total: Tensor, tokens: Tensor) -> Tensor:
        if self._ranks.size > 1:
            dist.all_reduce(total)
        return total / self._labels(tokens)

    def _compiled_if_possible(self, work: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
        try:
            return work(tokens)
        except _COMPILER_FAILURE as error:
            if memory.is_exhausted(error):
                raise
            reason = first_line(error)
        logger.warning("going on uncompiled, which is slower: %s", reason)
        self.passes.compiles_layers = self.passes.compiles_loss = False
        return work(tokens)

    def _note(self, *, overflowed: bool) -> None:
        self.step += 1
        self.skipped += overflowed
        no_scale_helps = overflowed and self.scale.value <= self.scale.least
        self._skips_in_a_row = self._skips_in_a_row + 1 if no_scale_helps else 0
        self.scale.update(overflowed=overflowed)
        if self._skips_in_a_row >= MAX_SKIPS:
            remedy = "lower --lr" + (", or use --bf16" if self.dtype == torch.float16 else "")
            raise TrainingError(
                f"by iteration {self.step}, {MAX_SKIPS} steps in a row had a loss or gradient "
                f"that is not finite, and no loss scale can help; {remedy}"
            )


def adam(weights: list[Tensor], args: argparse.Namespace, *, fused: bool) -> torch.optim.AdamW:
    """Its state is allocated at once: under --fp16 the first real step can be the twentieth."""
    optimizer = torch.optim.AdamW(
        [
            {"params": [weight for weight in weights if weight.dim() > 1], "wd_mult": 1.0},
            {"params": [weight for weight in weights if weight.dim() == 1], "wd_mult": 0.0},
        ],
        betas=(args.adam_beta1, args.adam_beta2),
        eps=args.adam_eps,
        fused=fused or None,
    )
    for weight in weights:
        optimizer.state[weight] = {
            "step": torch.zeros((), device=weight.device),
            "exp_avg": torch.zeros_like(weight),
            "exp_avg_sq": torch.zeros_like(weight),
        }
    return optimizer


def schedule(optimizer: torch.optim.Optimizer, args: argparse.Namespace) -> Any:
    """It counts samples, and not those of skipped steps."""
    warm_up = args.lr_warmup_iters or (args.lr_warmup_fraction or 0) * args.lr_decay_iters
    return OptimizerParamScheduler(
        optimizer,
        init_lr=0.0,
        max_lr=args.lr,
        min_lr=args.min_lr,
        lr_warmup_steps=warm_up * args.global_batch_size,
        lr_decay_steps=args.lr_decay_iters * args.global_batch_size,
        lr_decay_style=args.lr_decay_style,
        start_wd=args.weight_decay,
        end_wd=args.weight_decay,
        wd_incr_steps=1,
        wd_incr_style="constant",
    )
