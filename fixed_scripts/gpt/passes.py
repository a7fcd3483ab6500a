"""GPTModel's forward and backward, restated over its weights so that they can be fused.

megatron-core's own forward is full of process groups and RNG forks, which break the graph. On a
GPU, our Triton kernels run where they can, and torch.compile elsewhere. The tests hold all to the
same loss and gradients.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fixed_scripts.common import triton_support

LOSS_ROWS = 4096
# In place, twice the rows take the same memory. Up to this many logits, more save time.
IN_PLACE_LOGITS = 16384 * 51200
# A fused layer norm holds a whole row in registers.
MAX_FUSED_WIDTH = 8192
_PARTS = (
    "input_layernorm",
    "self_attention.linear_qkv",
    "self_attention.linear_proj",
    "pre_mlp_layernorm",
    "mlp.linear_fc1",
    "mlp.linear_fc2",
)

Weights = list[tuple[Tensor, Tensor]]


def _layer(
    x: Tensor, weights: Weights, heads: int, eps: float, rates: tuple[float, float]
) -> Tensor:
    """`x` is [batch, sequence, hidden]. `rates` are those of attention and hidden dropout."""
    norm1, qkv, projection, norm2, up, down = [(w.to(x.dtype), b.to(x.dtype)) for w, b in weights]
    packed = functional.linear(functional.layer_norm(x, x.shape[-1:], *norm1, eps), *qkv)
    query, key, value = packed.unflatten(-1, (heads, 3, -1)).transpose(1, 2).unbind(3)
    context = functional.scaled_dot_product_attention(
        query, key, value, dropout_p=rates[0], is_causal=True
    )
    attended = functional.linear(context.transpose(1, 2).flatten(2), *projection)
    x = x + functional.dropout(attended, rates[1])
    wide = functional.linear(functional.layer_norm(x, x.shape[-1:], *norm2, eps), *up)
    narrow = functional.linear(functional.gelu(wide, approximate="tanh"), *down)
    return x + functional.dropout(narrow, rates[1])


def _cross_entropy(logits: Tensor, labels: Tensor, factor: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's loss and, given a `factor`, that multiple of its gradient."""
    log_softmax = logits.float().log_softmax(dim=1)
    losses = -log_softmax.gather(1, labels[:, None])
    if factor is None:
        return losses, losses
    is_label = torch.arange(logits.size(1), device=logits.device) == labels[:, None]
    return losses, ((log_softmax.exp() - is_label.float()) * factor).to(logits.dtype)


class Passes:
    """The weights and their gradients stay in float32; all else is in `dtype`."""

    def __init__(self, model: Any, dtype: torch.dtype, *, recompute: bool, compiled: bool) -> None:
        self.compiles_layers = self.compiles_loss = compiled
        self._model, self._dtype, self._recompute = model, dtype, recompute
        self._table: Tensor = model.embedding.word_embeddings.weight
        self._layers = [
            [(part.weight, part.bias) for part in map(layer.get_submodule, _PARTS)]
            for layer in model.decoder.layers
        ]

    def backward(self, tokens: Tensor, factor: Tensor) -> Tensor:
        """Gives the summed loss, and adds `factor` times its gradient to each weight's."""
        hidden = self._hidden(tokens[:, :-1], training=True)
        gradient = torch.empty_like(hidden)
        loss = self._head(hidden, tokens[:, 1:].flatten(), factor, gradient)
        hidden.backward(gradient)
        return loss

    @torch.no_grad()
    def loss(self, tokens: Tensor) -> Tensor:
        return self._head(self._hidden(tokens[:, :-1], training=False), tokens[:, 1:].flatten())

    def _hidden(self, tokens: Tensor, *, training: bool) -> Tensor:
        config, norm = self._model.config, self._model.decoder.final_layernorm
        rates = (config.attention_dropout, config.hidden_dropout) if training else (0.0, 0.0)
        positions = self._model.embedding.position_embeddings.weight[: tokens.size(1)]
        x = (functional.embedding(tokens, self._table) + positions).to(self._dtype)
        x = functional.dropout(x, rates[1])
        heads, final_norm = config.num_attention_heads, (norm.weight, norm.bias)
        if self._fuses_layers():
            from fixed_scripts.gpt import fused_layers

            fused = fused_layers.run(x, self._layers, final_norm, heads, norm.eps, rates)
            return fused.flatten(0, 1)
        layer = _compile(_layer) if self.compiles_layers else _layer
        if training and self._recompute:
            layer = functools.partial(checkpoint, layer, use_reentrant=False)
        for weights in self._layers:
            x = layer(x, weights, heads, norm.eps, rates)
        scale, shift = norm.weight.to(x.dtype), norm.bias.to(x.dtype)
        return functional.layer_norm(x, x.shape[-1:], scale, shift, norm.eps).flatten(0, 1)

    def _fuses_layers(self) -> bool:
        """Two tensors pass between fused layers, which would double what recomputing keeps."""
        suits = not self._recompute and self._table.size(1) <= MAX_FUSED_WIDTH
        return self.compiles_layers and suits and triton_support.is_usable(self._table.device)

    @torch.no_grad()
    def _head(
        self,
        hidden: Tensor,
        labels: Tensor,
        factor: Tensor | None = None,
        gradient: Tensor | None = None,
    ) -> Tensor:
        """With `factor` known beforehand, a chunk's logits are used up as soon as they exist."""
        table, losses = self._table.to(self._dtype), []
        cross_entropy, chunk = self._loss_function()
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            loss, of_logits = cross_entropy(hidden[rows] @ table.t(), labels[rows], factor)
            losses.append(loss)
            if gradient is not None and self._table.grad is not None:
                torch.mm(of_logits, table, out=gradient[rows])
                self._table.grad += of_logits.t() @ hidden[rows]
            del of_logits  # before the next chunk's are made
        return torch.cat(losses).sum()

    def _loss_function(self) -> tuple[Callable[..., tuple[Tensor, Tensor]], int]:
        """And the rows to give it at a time."""
        if self.compiles_loss and triton_support.is_usable(self._table.device):
            from fixed_scripts.gpt import loss_kernel

            fit = IN_PLACE_LOGITS // len(self._table) // LOSS_ROWS * LOSS_ROWS
            return loss_kernel.cross_entropy, max(2 * LOSS_ROWS, fit)
        return _compile(_cross_entropy) if self.compiles_loss else _cross_entropy, LOSS_ROWS


@functools.cache
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)
