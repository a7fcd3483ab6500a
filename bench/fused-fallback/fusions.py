"""Each fusion as a user switches it on, and what plain torch gives for the same input."""

import torch
from layers import configure
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.fusions.fused_layer_norm import FusedLayerNorm
from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.utils import attention_mask_func
from torch import Tensor


def bias_dropout_add(x: Tensor) -> tuple[Tensor, Tensor]:
    bias, residual = torch.randn_like(x[0, 0]), torch.randn_like(x)
    torch.manual_seed(1)
    actual = get_bias_dropout_add(training=True, fused=True)((x, bias), residual, 0.1)
    torch.manual_seed(1)
    return actual, residual + torch.dropout(x + bias, 0.1, train=True)


def softmax(x: Tensor) -> tuple[Tensor, Tensor]:
    scores, future = x[None].half(), torch.ones_like(x[0], dtype=torch.bool).triu(1)[None, None]
    fused = FusedScaleMaskSoftmax(
        input_in_fp16=True,
        input_in_bf16=False,
        attn_mask_type=AttnMaskType.causal,
        scaled_masked_softmax_fusion=True,
        mask_func=attention_mask_func,
        softmax_in_fp32=True,
        scale=2.0,
    )
    expected = (2 * scores.float()).masked_fill(future, -torch.inf).softmax(-1).half()
    return fused(scores, future), expected


def gradient_accumulation(x: Tensor) -> tuple[Tensor, Tensor]:
    config = configure(x.size(-1), gradient_accumulation_fusion=True)
    layer = ColumnParallelLinear(x.size(-1), 8, config=config, init_method=config.init_method)
    layer.to(x.device)
    layer.weight.main_grad = torch.ones_like(layer.weight)
    layer(x)[0].square().sum().backward()
    (expected,) = torch.autograd.grad((x @ layer.weight.t()).square().sum(), layer.weight)
    return layer.weight.main_grad, 1 + expected


def layer_norm(x: Tensor) -> tuple[Tensor, Tensor]:
    config = configure(x.size(-1))
    layer = FusedLayerNorm(config, x.size(-1)).to(x.device)
    for weight in layer.parameters():
        torch.nn.init.normal_(weight)
    normal = (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()
    return layer(x), normal * layer.weight + layer.bias
