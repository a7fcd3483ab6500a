"""Forward and backward as CUDA graphs: launched one by one, the UNet's kernels starve the GPU."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from fixed_scripts.common import graphs

MOST_SHAPES = 16
# Larger batches keep the GPU busy by themselves, and have no memory to spare for a graph.
MOST_VALUES = 2 * 4 * 64**3

logger = logging.getLogger("training")

Inputs = dict[str, Tensor]


class Replay:
    """A shape runs eagerly the first time, and from then on as a graph. `work` can be repeated."""

    def __init__(self, work: Callable[[Inputs], Tensor], device: torch.device) -> None:
        self._work = work
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._inputs: dict[torch.Size, Inputs] = {}
        self._graphs: dict[torch.Size, graphs.Captured] = {}
        self._given_up = False

    def __call__(self, inputs: Inputs) -> Tensor:
        shape = inputs["x"].shape
        if shape in self._inputs and shape not in self._graphs:
            self._capture(shape)
        if shape in self._graphs:
            for name, fixed in self._inputs[shape].items():
                fixed.copy_(inputs[name])
            graph, loss = self._graphs[shape]
            graph.replay()
            return loss.clone()
        if not self._given_up and shape.numel() <= MOST_VALUES and len(self._inputs) < MOST_SHAPES:
            self._inputs[shape] = {name: tensor.clone() for name, tensor in inputs.items()}
        return self._run_eagerly(inputs)

    def _capture(self, shape: torch.Size) -> None:
        fixed = self._inputs[shape]
        try:
            captured = graphs.capture(lambda: self._work(fixed), self._stream, self._pool)
        except graphs.CaptureError as error:
            self._give_up(str(error))
        else:
            self._graphs[shape] = captured
            logger.info("batches of %s run as a CUDA graph", " × ".join(map(str, shape)))

    def _run_eagerly(self, inputs: Inputs) -> Tensor:
        try:
            with graphs.on_stream(self._stream):
                return self._work(inputs)
        except torch.OutOfMemoryError:
            if not self._graphs:
                raise
        self._give_up("a larger batch needs their memory")
        return self._run_eagerly(inputs)

    def _give_up(self, reason: str) -> None:
        logger.warning("going on without CUDA graphs, which is slower: %s", reason)
        torch.cuda.synchronize()
        self._given_up = True
        self._inputs.clear()
        self._graphs.clear()
        torch.cuda.empty_cache()
