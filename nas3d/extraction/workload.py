"""Counts the work in a forward pass from its shapes alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# Past so many values, a result no longer fits a processor's caches, and each one costs more.
_CACHES = {"past_4_mb": 1 << 20, "past_16_mb": 1 << 22}
KINDS = (
    "macs",  # the true count; the others are what a latency model needs
    "spatial_macs",
    "pointwise_macs",
    "narrow_macs",
    "depthwise_macs",
    "matrix_macs",
    "conv_inputs",
    "conv_outputs",
    "resized",
    "doubled",
    "moved",
    "searched",
    "elementwise",
    "operators",
    *_CACHES,
)
CONVOLUTION_KINDS = ("spatial_macs", "pointwise_macs", "conv_inputs", "conv_outputs")
_LANES = 16  # CPU kernels pad channels to a multiple of their vector width
_CONVS = {"conv1d", "conv2d", "conv3d"}
_MATRIX = {"matmul", "__matmul__", "bmm", "linear"}
_KIND_BY_NAME = {
    **dict.fromkeys(("interpolate", "grid_sample"), "resized"),
    **dict.fromkeys(("argmax", "gather", "softmax", "topk"), "searched"),
    **dict.fromkeys(
        ("cat", "pad", "permute", "transpose", "index_select", "__getitem__", "pixel_shuffle"),
        "moved",
    ),
}
_FREE = {"relu", "reshape", "view", "flatten", "contiguous", "float", "detach", "to"}


class WorkCounter(TorchFunctionMode):
    """Runs networks on tensors without data, and remembers each operator's result.

    Subnets of one space repeat the same few thousand calls, so a count soon takes milliseconds.
    """

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Any, tuple[Any, np.ndarray]] = {}
        self._rows: list[np.ndarray] = []
        self._side_effects = 0

    def count(self, network: nn.Module, inputs: Iterable[Tensor]) -> dict[str, float]:
        shapes = _without_data(list(inputs))
        self._rows = [np.zeros(len(KINDS))]
        with torch.no_grad(), self:
            network(*shapes)
        return dict(zip(KINDS, np.sum(self._rows, axis=0).tolist(), strict=True))

    def remember_calls(self, network: nn.Module) -> None:
        """Each module then runs once for each shape of its inputs, and can only be counted."""
        if "forward" not in vars(network):
            vars(network)["forward"] = partial(self._call, network, {})
            for child in network.children():
                self.remember_calls(child)

    def _call(self, module: nn.Module, known: dict[Any, Any], *args: Any, **kwargs: Any) -> Any:
        """A call with side effects is not remembered, and nor are those around it."""
        inputs, first, effects = (args, kwargs), len(self._rows), self._side_effects
        if module._forward_hooks or module._forward_pre_hooks or not _is_plain(inputs):
            self._side_effects += 1
            return type(module).forward(module, *args, **kwargs)
        if (key := _signature(inputs)) not in known:
            attributes = dict(vars(module))
            result = type(module).forward(module, *args, **kwargs)
            assigned = any(item is not attributes.get(name) for name, item in vars(module).items())
            if assigned or key != _signature(inputs):
                self._side_effects += 1
            if effects != self._side_effects or not _is_plain(result, tuple):
                return result
            known[key] = result, np.sum([self._rows[0], *self._rows[first:]], axis=0)
        result, row = known[key]
        self._rows[first:] = [row]
        return result

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "dim", "size"):
            return func(*args, **(kwargs or {}))
        if name == "batch_norm":  # export folds it into its convolution
            return args[0]
        key = (func, _signature(args), _signature(kwargs))
        if key not in self._known:
            result = func(*_without_data(args), **_without_data(kwargs or {}))
            work = _work(name, args, result) if isinstance(result, Tensor) else {}
            if work:
                work |= {kind: max(0, result.numel() - fit) for kind, fit in _CACHES.items()}
            self._known[key] = result, np.array([work.get(kind, 0) for kind in KINDS], float)
        result, row = self._known[key]
        self._rows.append(row)
        return result


def _work(name: str, args: Any, result: Tensor) -> dict[str, float]:
    outputs = result.numel()
    inputs = args[0].numel() if args and isinstance(args[0], Tensor) else 0
    if name in _FREE:
        return {}
    if name in _CONVS:
        rows, columns, *kernel = args[1].shape
        taps = outputs * math.prod(kernel)
        padded = taps * _padded(rows) / rows
        if columns == 1 and args[0].shape[1] > 1:
            work = {"depthwise_macs": padded}
        elif columns < _LANES:
            work = {"narrow_macs": padded * columns}
        else:
            work = {
                "spatial_macs" if max(kernel) > 1 else "pointwise_macs": padded * _padded(columns)
            }
        return work | {
            "macs": taps * columns,
            "conv_inputs": inputs,
            "conv_outputs": outputs,
            "operators": 1,
        }
    if name.startswith("conv_transpose"):
        macs = inputs * math.prod(args[1].shape[1:])
        return {"macs": macs, "matrix_macs": macs, "moved": outputs, "operators": 1}
    if name in _MATRIX:
        macs = outputs * args[0].shape[-1]
        return {"macs": macs, "matrix_macs": macs, "operators": 1}
    if name == "interpolate" and outputs == 4 * inputs and result.shape[1] % _LANES == 0:
        return {"doubled": outputs, "operators": 1}
    kind = _KIND_BY_NAME.get(name, "elementwise")
    return {kind: outputs if kind in ("moved", "resized") else max(inputs, outputs), "operators": 1}


def _padded(channels: int) -> int:
    return math.ceil(channels / _LANES) * _LANES


def _is_plain(item: Any, containers: Any = (tuple, list, dict)) -> bool:
    """Whether its signature says all that matters of it."""
    if isinstance(item, containers):
        parts = item.values() if isinstance(item, dict) else item
        return all(_is_plain(part, containers) for part in parts)
    return item is None or isinstance(item, Tensor | nn.Module | int | float | str)


def _signature(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.shape, item.stride(), item.dtype
    if isinstance(item, list | tuple):
        return tuple(map(_signature, item))
    if isinstance(item, dict):
        return tuple((key, _signature(value)) for key, value in item.items())
    return (item.start, item.stop, item.step) if isinstance(item, slice) else item


def _without_data(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.to("meta")
    if type(item) in (list, tuple):
        return type(item)(map(_without_data, item))
    if isinstance(item, dict):
        return {key: _without_data(value) for key, value in item.items()}
    return item
