"""What an index is looked up in, and the watched models in which to find that again."""

import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

MODELS: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


class Table(NamedTuple):
    size: int
    weight_id: int = 0
    of_classes: bool = False
    ignored: int | None = None

    def ends(self, indices: Tensor) -> Tensor:
        """The lowest and the highest, on their own device."""
        if self.ignored is not None:
            indices = indices.long()
            indices = indices.masked_fill(indices == self.ignored, 0)
        return torch.stack(torch.aminmax(indices))

    def outside(self, indices: Tensor) -> int | None:
        low, high = map(int, self.ends(indices))
        return high if high >= self.size else low if low < 0 else None


def named_modules() -> Iterator[tuple[str, nn.Module]]:
    for model in list(MODELS):
        yield from model.named_modules()


def owners(table: Table) -> list[nn.Module]:
    """The modules that may hold it. Several, if only its size is known."""
    modules = [module for _, module in named_modules()]
    if table.of_classes:
        widths = ("out_features", "out_channels")
        return [m for m in modules if table.size in (vars(m).get(key) for key in widths)][-1:]
    sized = [module for module in modules if vars(module).get("num_embeddings") == table.size]
    # An output layer may share the weight, so the embeddings are asked first.
    for module in (*sized, *modules):
        if any(id(weight) == table.weight_id for weight in module.parameters(recurse=False)):
            return [module]
    return sized
