"""Replays a training step as one CUDA graph, or runs it eagerly where that cannot be done."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fixed_scripts.common import graphs, rng

WARM_UP_STEPS = 3

logger = logging.getLogger("training")


def is_supported(device: torch.device) -> bool:
    return device.type == "cuda"


class GraphedStep:
    """Every call is one real step: warm-up is not thrown away, and capture executes nothing."""

    def __init__(self, step: Callable[..., Tensor], device: torch.device) -> None:
        self._step = step
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._inputs: list[Tensor] = []
        self._warm_steps = 0
        self._captured: graphs.Captured | None = None
        self._given_up = False

    @property
    def replaying(self) -> bool:
        return self._captured is not None

    def __call__(self, *inputs: Tensor) -> Tensor:
        self._inputs = self._inputs or [torch.empty_like(given) for given in inputs]
        if not self._given_up and _kinds(inputs) != _kinds(self._inputs):
            self.give_up("the batches differ in shape or type")
        if not self._given_up:
            for fixed, given in zip(self._inputs, inputs, strict=True):
                fixed.copy_(given)
            if self._warm_steps < WARM_UP_STEPS:
                return self._warm_up()
            if self._captured is None:
                self._try_capture()
        if self._captured is None:
            with graphs.on_stream(self._stream):
                return self._step(*inputs)
        graph, loss = self._captured
        graph.replay()
        return loss.clone()

    def give_up(self, reason: str) -> None:
        torch.cuda.synchronize(self._device)  # a replay may still be using the graph's memory
        self._given_up, self._captured = True, None
        logger.warning("the step cannot run as a CUDA graph (%s); going on eagerly", reason)

    def _warm_up(self) -> Tensor:
        before = _host_generators()
        with graphs.on_stream(self._stream):
            loss = self._step(*self._inputs)
        self._warm_steps += 1
        if _host_generators() != before:
            self.give_up("the network draws random numbers on the CPU, which a graph would repeat")
        return loss

    def _try_capture(self) -> None:
        try:
            self._captured = graphs.capture(lambda: self._step(*self._inputs), self._stream)
        except graphs.CaptureError as error:
            self.give_up(str(error))
        else:
            logger.info("the step runs as a CUDA graph")


def _kinds(tensors: Sequence[Tensor]) -> list[tuple[torch.Size, torch.dtype]]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


def _host_generators() -> dict[str, Any]:
    state = rng.capture(torch.device("cpu"))
    return state | {"torch": state["torch"].tolist()}
