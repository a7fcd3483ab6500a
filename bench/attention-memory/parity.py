"""`extended` set-ups must take the original's path, and `plain` ones the fixes'.

`extended` must agree bit for bit. `plain` also runs under DDP and in random configurations, with a
stand-in for apex's gradient accumulation kernel. The fixes work under tensor and sequence
parallelism, and with `gradient_accumulation_fusion` or `overlap_param_gather`.

These take the original's path, and the log says why:

- Both fixes: a module that they would skip (softmax, dropout, output layer) with a hook, a
  subclass, a wrapper or a replaced method; a replaced function on the way; a global module hook;
  autocast, torch.compile, forward-mode differentiation, a TorchFunctionMode or a tensor subclass;
  `batch_invariant_mode`.
- Attention: a softmax offset, a sliding window or soft-capping; a mask that is not boolean, or a
  causal one that is not square; a padding mask that apex's kernel would take; on a GPU, float64 or
  a head width that is no multiple of 8.
- The loss: a model's own loss; gathered output; an output layer with a bias; a hook on the weight;
  FSDP; multi-token prediction; `use_mup`, `cross_entropy_loss_fusion` or
  `defer_embedding_wgrad_compute`.

So does the loss, silently, where chunks would not save memory: in half precision, a micro-batch
with fewer tokens than about twice the hidden size.

Two differences are not compared. A masked score is lowered to minus infinity, not replaced by
-10000, which shows only if real scores are as low or a masked key is NaN. And a TorchDispatchMode
or a saved-tensor hook sees the new operators and tensors.
"""

import contextlib
import copy
import random
import sys
import types
from typing import Any

import torch
from torch import Tensor

import harness


def accumulate(inputs: Tensor, grad_output: Tensor, main_grad: Tensor) -> None:
    main_grad += grad_output.float().t() @ inputs.float()


# The original refuses gradient_accumulation_fusion without apex's kernel, so both arms get this.
kernel: Any = types.ModuleType("fused_weight_gradient_mlp_cuda")
kernel.wgrad_gemm_accum_fp32 = accumulate
sys.modules[kernel.__name__] = kernel
# An apex without its extensions would stop the original, and they do not run on the CPU.
sys.modules["apex"] = None  # type: ignore[assignment]
arm = harness.start()

import extensions  # noqa: E402
import small_gpt  # noqa: E402
from megatron.core.transformer.enums import AttnBackend  # noqa: E402
from small_gpt import Batch, build, from_logits, train, under_ddp, with_labels  # noqa: E402

BOTH = {"attention", "loss"} if arm.patched else set()
# In float32 the original's loss edits the logits in place, which a backward hook does not allow.
UNFUSED_BF16: dict[str, Any] = {
    "attention_backend": AttnBackend.unfused,
    "params_dtype": torch.bfloat16,
    "bf16": True,
}


def extended() -> None:
    """The other fix is off, so that nothing at all may differ."""
    for name, extend in extensions.OF_THE_LOSS.items():
        with harness.parity(arm, f"loss: {name}") as record, contextlib.ExitStack() as undo:
            model = build(arm.device, **extensions.SETTINGS, **UNFUSED_BF16)
            extend(model, undo)
            record(**train(model))
    for name, extend in extensions.OF_ATTENTION.items():
        with harness.parity(arm, f"attention: {name}") as record, contextlib.ExitStack() as undo:
            model = build(arm.device, **extensions.SETTINGS, attention_dropout=0.1)
            extend(model, undo)
            record(**train(model, from_logits))
    with harness.parity(arm, "deterministic_mode") as record:
        record(**train(build(arm.device, deterministic_mode=True, attention_dropout=0.1)))
    with harness.parity(arm, "too few tokens to save memory") as record:
        record(**train(build(arm.device, hidden_size=64, **UNFUSED_BF16)))


def distilled(model: Any, batch: Batch) -> Tensor:
    return 0.01 * from_logits(model, batch) + with_labels(model, batch)


def documents_apart(model: Any, batch: Batch) -> Tensor:
    start = random.randrange(1, small_gpt.LENGTH)
    batch.mask[..., start:, :start] = True
    batch.labels[0, :start] = -100
    return with_labels(model, batch)


def plain() -> None:
    for tied in (False, True):
        for fused in (False, True):
            for loss_of in (with_labels, distilled):
                name = f"DDP, tied={tied}, fusion={fused}, {loss_of.__name__}"
                with harness.parity(arm, name) as record:
                    model = build(arm.device, tied=tied, gradient_accumulation_fusion=fused)
                    record(**train(under_ddp(model), loss_of, BOTH))

    with harness.parity(arm, "DDP that never resets its flags") as record:
        model = under_ddp(build(arm.device, gradient_accumulation_fusion=True))
        model.config = copy.copy(model.config)
        model.config.cuda_graph_impl = "transformer_engine"
        from_logits(model, Batch(arm.device)).backward()
        record(**train(model, paths=BOTH))

    with harness.parity(arm, "overlap_param_gather") as record:
        overlaps = {"overlap_param_gather": True, "overlap_grad_reduce": True, "bucket_size": 1}
        model = under_ddp(build(arm.device), use_distributed_optimizer=True, **overlaps)
        record(**train(model, paths=BOTH))
        record(awaited=[group.param_gather_handle is None for group in model.bucket_groups])

    with harness.parity(arm, "a mask refilled through .data") as record:
        mask = Batch(arm.device).mask

        def refilled(model: Any, batch: Batch) -> Tensor:
            batch.mask = mask
            loss = with_labels(model, batch)
            mask.data[..., 1:, 0] ^= True
            return loss

        with torch.no_grad():
            model = build(arm.device)
            record(losses=[refilled(model, Batch(arm.device)) for _ in range(3)])

    with harness.parity(arm, "frozen output layer") as record:
        model = build(arm.device)
        model.output_layer.requires_grad_(False)
        record(**train(model, paths=BOTH))

    with harness.parity(arm, "activations offloaded") as record, torch.autograd.graph.save_on_cpu():
        record(**train(build(arm.device, tied=True), paths=BOTH))

    for number in range(12):
        with harness.parity(arm, f"random configuration {number}") as record:
            settings = random_settings()
            model = build(arm.device, **settings)
            if settings["gradient_accumulation_fusion"]:
                model = under_ddp(model)
            # The graph does not show what a checkpoint holds.
            paths = BOTH - {"attention"} if "recompute_granularity" in settings else BOTH
            record(**train(model, random.choice([with_labels, distilled, documents_apart]), paths))


def random_settings() -> dict[str, Any]:
    choices: dict[str, list[Any]] = {
        "tied": [False, True],
        "positions": ["learned_absolute", "none"],
        "num_layers": [1, 2, 3],
        "num_query_groups": [1, 2],
        "kv_channels": [8, 16],
        "attention_dropout": [0.0, 0.1],
        "normalization": ["LayerNorm", "RMSNorm"],
        "gated_linear_unit": [False, True],
        "add_bias_linear": [False, True],
        "apply_query_key_layer_scaling": [False, True],
        "softmax_scale": [None, 0.2],
        "gradient_accumulation_fusion": [False, True],
    }
    whole = {"recompute_granularity": "full", "recompute_method": "uniform"}
    recomputations: list[dict[str, Any]] = [
        {},
        {"recompute_granularity": "selective"},
        whole | {"recompute_num_layers": 1},
    ]
    chosen = {name: random.choice(values) for name, values in choices.items()}
    return chosen | random.choice(recomputations)


with small_gpt.job_of_one(arm.device):
    {"extended": extended, "plain": plain}[sys.argv[1]]()
