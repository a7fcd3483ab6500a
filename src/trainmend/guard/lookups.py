"""Checks the ids of each embedding lookup, and the labels of each loss."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainmend.guard import dispatch, errors, mirrors, wording
from trainmend.guard.errors import OutOfRangeError
from trainmend.guard.tables import Table

_EMBEDDINGS = ("embedding", "embedding_renorm_", "_embedding_bag", "_embedding_bag_forward_only")
_LOSSES_THAT_IGNORE = ("nll_loss_forward", "nll_loss2d_forward")
_INDEX_TYPES = (torch.int64, torch.int32, torch.uint8)

Read = Callable[..., tuple[Table, Tensor]]


def install(library: torch.library.Library) -> None:
    for names, read in (
        (_EMBEDDINGS, _embedding),
        (_LOSSES_THAT_IGNORE, _loss_that_ignores),
        (("multi_margin_loss",), _loss),
    ):
        for name in names:
            dispatch.intercept(library, name, functools.partial(_checked, read))


def _embedding(weight: Tensor, ids: Tensor, *_: Any) -> tuple[Table, Tensor]:
    return Table(weight.shape[0], id(weight) if isinstance(weight, nn.Parameter) else 0), ids


def _loss(
    scores: Tensor, labels: Tensor, *_: Any, ignored: int | None = None
) -> tuple[Table, Tensor]:
    classes = scores.shape[1 if scores.dim() > 1 else 0]
    return Table(classes, of_classes=True, ignored=ignored), labels


def _loss_that_ignores(scores: Tensor, labels: Tensor, *options: Any) -> tuple[Table, Tensor]:
    _weight, _reduction, ignored = options
    return _loss(scores, labels, ignored=ignored)


def _checked(read: Read, proceed: Callable[[], Any], *args: Any) -> Any:
    """A CPU kernel refuses a bad index at once, so a valid call is never looked into."""
    if _fails_later(args[1]):
        _inspect(_mirror, read, args)
        return proceed()
    try:
        return proceed()
    except (IndexError, RuntimeError):
        _inspect(_refuse, read, args)
        raise


def _fails_later(indices: Tensor) -> bool:
    return indices.is_cuda


def _inspect(check: Callable[[Table, Tensor], None], read: Read, args: tuple[Any, ...]) -> None:
    source, indices = args[:2]
    try:
        if _holds_values(indices) and source.dim() and source.numel():
            check(*read(*args))
    except OutOfRangeError:
        raise
    except Exception as error:
        mirrors.raise_if_from_gpu(error)
        errors.carry_on("ids and labels", error)


def _holds_values(indices: Tensor) -> bool:
    """The compiler's stand-ins are of another type."""
    return (
        type(indices) in (Tensor, nn.Parameter)
        and indices.dtype in _INDEX_TYPES
        and not indices.is_nested
        and indices.numel() > 0
    )


def _mirror(table: Table, indices: Tensor) -> None:
    if not (indices.is_cuda and torch.cuda.is_current_stream_capturing()):
        mirrors.note(table, indices)


def _refuse(table: Table, indices: Tensor) -> None:
    if indices.is_cpu and (value := table.outside(indices)) is not None:
        message = wording.out_of_range(table, value, wording.calling_module())
        raise OutOfRangeError(message) from None
