"""Work that is the same at every step, recorded once as a CUDA graph.

A small network's kernels take far less time to run than Python takes to launch them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nas3d.train.task import Batch


class Replay:
    """`work(batch)`, which adds to the gradients of `weights`, for batches of one shape."""

    def __init__(
        self, work: Callable[[Batch], Any], batch: Batch, weights: Sequence[Tensor]
    ) -> None:
        self._batch = {name: tensor.clone() for name, tensor in batch.items()}
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        earlier = _swap(weights, [None] * len(weights))
        torch.cuda.synchronize()
        with torch.cuda.stream(stream), torch.random.fork_rng([stream.device]):
            work(self._batch)  # sets up the kernels, which cannot be recorded
        _swap(weights, [None] * len(weights))
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._result = work(self._batch)
        recorded = zip(weights, _swap(weights, earlier), strict=True)
        self._gradients = [(weight, grad) for weight, grad in recorded if grad is not None]

    def __call__(self, batch: Batch) -> Any:
        """The first of a step's work. The result holds until the next call."""
        for name, tensor in self._batch.items():
            tensor.copy_(batch[name])
        self._graph.replay()
        for weight, gradient in self._gradients:
            weight.grad = gradient
        return self._result


def _swap(weights: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    previous = [weight.grad for weight in weights]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
    return previous
