"""Copies each GPU lookup's indices to the host without waiting, to be read on failure.

The copy is queued before the lookup, so it arrives even though the lookup's assertion then kills
the CUDA context. A table that was not reached holds earlier indices, which were valid.
"""

import torch
from torch import Tensor

from trainmend.guard import errors, pinned, wording
from trainmend.guard.errors import OutOfRangeError
from trainmend.guard.tables import Table

_MOST_MIRRORS = 4096
# Of more, only the range is copied. That takes more launches, which a large batch hides.
_MOST_INDICES = 1024
_mirrors: dict[tuple[Table, torch.dtype, torch.device], Tensor] = {}


def note(table: Table, indices: Tensor) -> None:
    key = (table, indices.dtype, indices.device)
    if key not in _mirrors:
        if len(_mirrors) >= _MOST_MIRRORS:
            return
        _mirrors[key] = pinned.zeros((_MOST_INDICES,), indices.dtype, indices.device)
    kept = indices.ravel() if indices.numel() <= _MOST_INDICES else table.ends(indices)
    _mirrors[key][: kept.numel()].copy_(kept, non_blocking=True)


def take_finding() -> OutOfRangeError | None:
    """The bad index that has arrived, if any has. It is given only once."""
    for (table, *_), mirror in list(_mirrors.items()):
        if (value := table.outside(mirror)) is not None:
            mirror.zero_()
            return OutOfRangeError(
                f"{wording.out_of_range(table, value)} On the GPU this set off a device-side "
                "assert, which surfaced at a later line. This process can no longer use the GPU."
            )
    return None


def raise_if_from_gpu(error: Exception) -> None:
    """The GPU's errors are the job's, though they surface in the guard."""
    if errors.is_from_gpu(error):
        if finding := take_finding():
            raise finding from error
        raise error
