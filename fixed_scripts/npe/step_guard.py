# The file that the lampe patch adds, so that an unpatched lampe will do. A test keeps them equal.
# ruff: noqa: B905, UP035
r"""Keeps non-finite values out of the weights and running statistics of a training run."""

from __future__ import annotations

import contextlib
import math
import warnings
import weakref
from typing import Any, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import Adam, AdamW, Optimizer

# When the optimizer skips on the device, the host looks at the counts once in so many steps.
READ_INTERVAL = 25


class StepGuard:
    r"""Takes an optimizer step unless the loss or gradient is not finite, and counts the skips."""

    def __init__(self, module: nn.Module | None, max_skips: int | None) -> None:
        if max_skips is not None and max_skips < 1:
            raise ValueError(f"max_skips must be at least 1, or None, not {max_skips}")
        self.max_skips = max_skips
        self._statistics = None if module is None else RunningStatistics(module)
        self._streak = self._skipped = 0
        self._device_counts: Tensor | None = None
        self._unread_steps = 0
        self._warned = False

    @property
    def skipped(self) -> int:
        r"""The number of steps skipped so far."""
        self._read_counts()
        return self._skipped

    def step(
        self, loss: Tensor, optimizer: Optimizer, clipped: Sequence[Tensor], clip: float | None
    ) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        finite = _are_finite(loss.detach()).all()

        if loss.requires_grad or finite:  # a constant NaN is a caller's way to skip a batch
            optimizer.zero_grad()
            _backward(loss, finite)
            usable = _gradient_is_usable(parameters, clipped, clip).to(finite.device)
            # Ranks share the gradient, not the loss, and must all decide alike.
            finite = usable if _is_distributed() else usable & finite

        if _skips_on_device(optimizer):
            self._step_on_device(optimizer, finite)
        else:
            self._step_on_host(optimizer, finite)

        interval = min(READ_INTERVAL, self.max_skips or READ_INTERVAL) if finite.is_cuda else 1
        if self._unread_steps == 0 or (self._unread_steps >= interval and not _is_capturing()):
            self.check()

    def check(self) -> None:
        r"""Reports skipped steps. Call it now and then when replaying steps from a CUDA graph."""
        self._read_counts()
        advice = (
            ""
            if self._statistics is not None
            else " If the network has BatchNorm layers, pass it to GDStep as `module=`: a "
            "non-finite input spoils their running statistics even when the step is skipped."
        )
        if self.max_skips is not None and self._streak >= self.max_skips:
            raise FloatingPointError(
                f"GDStep skipped {self._streak} steps in a row because the loss or its gradient "
                "was not finite, so training has stopped making progress. Look for NaN or "
                "infinite values in the data, or lower the learning rate. `max_skips=None` lifts "
                f"this limit.{advice}"
            )
        if self._skipped and not self._warned:
            self._warned = True
            warnings.warn(
                "GDStep skipped a step because the loss or its gradient was not finite. Further "
                f"skips are counted in `step.guard.skipped`.{advice}",
                RuntimeWarning,
                stacklevel=4,
            )

    def _step_on_host(self, optimizer: Optimizer, keep: Tensor) -> None:
        finite = bool(keep) if self._statistics is None else self._statistics.settle_on_host(keep)
        if finite:
            optimizer.step()
        self._streak = 0 if finite else self._streak + 1
        self._skipped += not finite

    def _step_on_device(self, optimizer: Any, finite: Tensor) -> None:
        if self._statistics is not None:
            self._statistics.settle(finite)
        skip = ~finite
        optimizer.grad_scale, optimizer.found_inf = None, skip.float()  # as GradScaler does
        try:
            optimizer.step()
        finally:
            del optimizer.grad_scale, optimizer.found_inf

        if self._device_counts is None or self._device_counts.device != finite.device:
            self._read_counts()
            self._device_counts = torch.stack(
                [finite.new_full((), n, dtype=torch.long) for n in (self._streak, self._skipped)]
            )
        # In place, so that a replayed CUDA graph keeps counting.
        self._device_counts.add_(skip)[0].mul_(skip)
        self._unread_steps += 1

    def _read_counts(self) -> None:
        if self._device_counts is not None:
            self._streak, self._skipped = self._device_counts.tolist()
        self._unread_steps = 0


class RunningStatistics:
    r"""A copy of a module's normalization statistics as they stood after the last good step."""

    def __init__(self, module: nn.Module) -> None:
        self._layers = [layer for layer in module.modules() if isinstance(layer, _NormBase)]
        self._saved: dict[tuple[torch.device, torch.dtype], Tensor] = {}
        self.save()
        # Loading a checkpoint after this point must not be undone by the next skipped step.
        for layer in self._layers:
            layer.register_load_state_dict_post_hook(_SaveAfterLoad(self))

    def save(self) -> None:
        groups = self._buffers().items()
        self._saved = {key: _flatten(buffers) for key, buffers in groups}

    def settle_on_host(self, keep: Tensor) -> bool:
        r"""Also reads `keep`. In a good step that is the only sync, and nothing is copied back."""
        groups = self._buffers().items()
        current = {key: _flatten(buffers) for key, buffers in groups}
        good = keep
        for values in current.values():
            if values.is_floating_point():
                good = good & _are_finite(values).all().to(keep.device)
        if good:
            self._saved = current
            return True
        self.settle(keep)
        return bool(keep)

    def settle(self, keep: Tensor) -> None:
        r"""Keeps the current statistics or goes back to the saved ones, without a host sync."""
        for key, buffers in self._buffers().items():
            current = _flatten(buffers)
            saved = self._saved_like(key, current)
            good = keep.to(current.device)
            # A huge input can overflow a variance and still leave the loss finite.
            if current.is_floating_point():
                good = good & _are_finite(current)
            saved.copy_(torch.where(good, current, saved))
            if current.device.type != "cpu" or not good.all():  # on the CPU, asking is free
                # `.data`, since another loss may still need a buffer for its backward pass.
                _copy_all([buffer.data for buffer in buffers], _unflatten(saved, buffers))

    def _saved_like(self, key: tuple[torch.device, torch.dtype], current: Tensor) -> Tensor:
        r"""Follows the module through `.to()`; starts afresh if its layers have changed."""
        if key not in self._saved or self._saved[key].shape != current.shape:
            moved = (
                saved
                for saved in self._saved.values()
                if saved.shape == current.shape
                and saved.is_floating_point() == current.is_floating_point()
            )
            self._saved[key] = next(moved, current).to(current, copy=True)
        return self._saved[key]

    def _buffers(self) -> dict[tuple[torch.device, torch.dtype], list[Tensor]]:
        groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for layer in self._layers:
            for name in ("running_mean", "running_var", "num_batches_tracked"):
                buffer = layer._buffers.get(name)
                if buffer is not None and type(buffer) is not nn.UninitializedBuffer:
                    groups.setdefault((buffer.device, buffer.dtype), []).append(buffer)
        return groups


class _SaveAfterLoad:
    def __init__(self, statistics: RunningStatistics) -> None:
        self._statistics = weakref.ref(statistics)

    def __call__(self, layer: nn.Module, _incompatible_keys: object) -> None:
        statistics = self._statistics()
        if statistics is not None:
            statistics.save()

    def __reduce__(self) -> tuple[Any, ...]:
        # In a copied or pickled module this becomes an inert built-in, which loads anywhere.
        return getattr, ({}, "__setitem__")


def _backward(loss: Tensor, finite: Tensor) -> None:
    r"""Runs for every loss: a rank that left it out would leave the others waiting for ever."""
    if loss.numel() != 1 or not loss.requires_grad:
        if finite:
            loss.backward()  # for torch's own error
        return
    # The NaN reaches the gradient, and with it every rank. A seed of one is torch's default.
    seed = torch.ones_like(loss).masked_fill_(~finite, math.nan)
    with contextlib.ExitStack() as stack:
        if torch.is_anomaly_enabled() and not finite:
            stack.enter_context(torch.autograd.set_detect_anomaly(False))
        loss.backward(seed)


def _gradient_is_usable(
    parameters: Sequence[Tensor], clipped: Sequence[Tensor], clip: float | None
) -> Tensor:
    if clip is None:
        return _is_finite([p.grad for p in parameters if p.grad is not None])
    usable = _are_finite(nn.utils.clip_grad_norm_(clipped, clip))
    if len(parameters) != len(clipped):  # a group was added to the optimizer later
        usable = usable & _gradient_is_usable(parameters, (), None).to(usable.device)
    return usable


def _is_finite(gradients: Sequence[Tensor]) -> Tensor:
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    dense = [g for g in dense if g.numel()]
    if not dense:
        return torch.tensor(True)
    # The 2-norm is ten times faster on the CPU, but it can overflow, so only its yes is final.
    if all(g.device.type == "cpu" for g in dense):
        finite = torch.stack(torch._foreach_norm(dense, 2)).isfinite().all()
        if finite:
            return finite
    largest = torch._foreach_norm(dense, math.inf)
    return torch.stack([value.to(largest[0].device) for value in largest]).isfinite().all()


def _are_finite(values: Tensor) -> Tensor:
    r"""Half the kernels of `isfinite`. Small networks are bound by the host, so each one counts."""
    return values.abs() < math.inf


def _skips_on_device(optimizer: Optimizer) -> bool:
    # Not fused SGD: skipping its first step leaves its momentum uninitialized.
    return (
        type(optimizer) in (Adam, AdamW)
        and getattr(optimizer, "_step_supports_amp_scaling", False)
        and all(group.get("fused") for group in optimizer.param_groups)
    )


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _flatten(buffers: list[Tensor]) -> Tensor:
    r"""Statistics are vectors, and counts are scalars; they never share a dtype."""
    return torch.cat(buffers) if buffers[0].dim() else torch.stack(buffers)


def _unflatten(flat: Tensor, buffers: list[Tensor]) -> Sequence[Tensor]:
    if buffers[0].dim():
        return flat.split_with_sizes([buffer.size(0) for buffer in buffers])
    return flat.unbind()


def _copy_all(targets: list[Tensor], sources: Sequence[Tensor]) -> None:
    if hasattr(torch, "_foreach_copy_"):  # torch 2.1 and later
        torch._foreach_copy_(targets, list(sources))
    else:
        for target, source in zip(targets, sources):
            target.copy_(source)
