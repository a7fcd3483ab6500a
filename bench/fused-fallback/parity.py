"""What ran before must run the same: compiled fusions, fusions that are off, others' kernels.

apex's compiled kernels are not run: a stand-in shows that a kernel which imports is called.
"""

import random
import sys
import types
from typing import Any

import torch
from torch import Tensor

import harness


def provide(name: str, **members: Any) -> None:
    """Stands in for one of apex's extensions. No fallback could give its odd results."""
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update(members)


provide(
    "fused_weight_gradient_mlp_cuda",
    wgrad_gemm_accum_fp32=lambda x, upstream, total: total.add_(upstream.t() @ x, alpha=3),
)
# An apex without its extensions would stop the original.
sys.modules["apex"] = None  # type: ignore[assignment]
arm = harness.start()

from layers import configure  # noqa: E402
from megatron.core import jit, optimizer  # noqa: E402
from megatron.core.fusions import fused_layer_norm  # noqa: E402
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add  # noqa: E402
from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax  # noqa: E402
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear  # noqa: E402
from megatron.core.transformer.enums import AttnMaskType  # noqa: E402
from megatron.core.transformer.mlp import MLP, MLPSubmodules  # noqa: E402
from megatron.core.transformer.utils import attention_mask_func  # noqa: E402

compiled: list[torch.fx.GraphModule] = []


def backend(graph: torch.fx.GraphModule, _: object) -> Any:
    """Inductor's kernels are tuned by the clock, and need not repeat."""
    compiled.append(graph)
    return graph


def train_a_block(*, compile_all: bool = False, **settings: Any) -> dict[str, Any]:
    config = configure(16, **settings)
    parts = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
    block = MLP(config, parts, ffn_hidden_size=config.ffn_hidden_size).to(arm.device)
    weights: Any = list(block.parameters())
    for weight in weights:
        weight.main_grad = torch.zeros_like(weight)
    add = get_bias_dropout_add(training=True, fused=config.bias_dropout_fusion)
    add = torch.compile(lambda *args, add=add: add(*args)) if compile_all else add
    adam, losses = optimizer.Adam(weights, lr=0.01), []
    for _ in range(3):
        x = torch.randn(8, 2, 16, device=arm.device, requires_grad=True)
        losses.append(add(block(x), x, 0.1).square().mean())
        losses[-1].backward()
        adam.step()
    gradients = [(weight.grad, weight.main_grad) for weight in weights]
    return {"losses": losses, "gradients": gradients, "weights": weights}


def softmax_of(kind: Any, mask: AttnMaskType, *, fused: bool = True) -> Tensor:
    module = kind(True, False, mask, fused, attention_mask_func, True, 2.0)
    scores = torch.randn(1, 4, 32, 32, device=arm.device).half()
    result: Tensor = module(scores, torch.rand(1, 1, 32, 32, device=arm.device) < 0.3)
    return result


class OwnSoftmax(FusedScaleMaskSoftmax):  # type: ignore[misc]
    """As ports to other accelerators have."""

    def get_batch_per_block(self, *_: int) -> int:
        return 1

    def forward_fused_softmax(self, scores: Tensor, mask: Tensor) -> Tensor:
        return scores.sin()


class OwnNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *_: Any) -> Tensor:
        return x.sin()


torch.compiler.set_stance(force_backend=backend)
for number in range(6):
    with harness.parity(arm, f"random configuration {number}") as record:
        names = "bias_activation_fusion", "bias_dropout_fusion", "gradient_accumulation_fusion"
        settings: dict[str, Any] = {name: random.random() < 0.7 for name in names}
        if random.random() < 0.5:
            settings |= {"gated_linear_unit": True, "activation_func": torch.nn.functional.silu}
        record(**train_a_block(**settings), graphs=len(compiled))

with harness.parity(arm, "a fusion inside the user's torch.compile") as record:
    record(**train_a_block(compile_all=True, bias_dropout_fusion=True), graphs=len(compiled))
    if not compiled:
        raise AssertionError("nothing was compiled")

with harness.parity(arm, "jit_fuser on a module, and with options") as record:
    linear = jit.jit_fuser(torch.nn.Linear(4, 4).to(arm.device), dynamic=False)
    record(output=linear(torch.randn(4, device=arm.device)), weights=linear.state_dict())

with harness.parity(arm, "softmax without the fusion, and with another kernel") as record:
    record(off=softmax_of(FusedScaleMaskSoftmax, AttnMaskType.padding, fused=False))
    record(own=softmax_of(OwnSoftmax, AttnMaskType.causal))

with harness.parity(arm, "apex's softmax") as record:
    for shift, name in enumerate(("masked", "upper_triang_masked")):
        provide(
            f"scaled_{name}_softmax_cuda",
            get_batch_per_block=lambda *_: 1,
            forward=lambda scores, *_, shift=shift: scores + shift,
        )
    kinds = AttnMaskType.padding, AttnMaskType.causal
    record(results=[softmax_of(FusedScaleMaskSoftmax, kind) for kind in kinds])

with harness.parity(arm, "another layer norm kernel") as record:
    fused_layer_norm.HAVE_FUSED_LAYER_NORM = True
    fused_layer_norm.FusedLayerNormAffineFunction = OwnNorm
    norm = fused_layer_norm.FusedLayerNorm(configure(16), 16).to(arm.device)
    record(output=norm(torch.randn(2, 16, device=arm.device)))
