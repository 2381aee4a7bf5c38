"""Follows a volume through a network's operators, to find where each map's cells lie in it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from nas3d.ct.cam.geometry import Geometry

_WINDOWS = {  # each one's arguments after the input
    "conv3d": ("weight", "bias", "stride", "padding", "dilation"),
    "conv_transpose3d": (
        "weight",
        "bias",
        "stride",
        "padding",
        "output_padding",
        "groups",
        "dilation",
    ),
    "avg_pool3d": ("kernel_size", "stride", "padding"),
    "max_pool3d": ("kernel_size", "stride", "padding", "dilation"),
}


class GeometryTracer(TorchFunctionMode):
    def __init__(self, volume: Tensor) -> None:
        super().__init__()
        self._size = tuple(volume.shape[2:])
        self._known = WeakIdKeyDictionary({volume: (np.ones(3), np.zeros(3))})

    def geometry(self, maps: Tensor, mirrored: bool = False) -> Geometry:
        """Of a (B, C, d, h, w) tensor that was computed meanwhile."""
        cells = tuple(maps.shape[2:])
        strides, offsets = self._known.get(maps) or _evenly(np.divide(self._size, cells))
        found = Geometry(strides.tolist(), offsets.tolist())
        return found.about_the_centre(self._size, cells) if mirrored else found

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, Tensor) or result.ndim != 5:
            return result
        flat = [x for arg in args for x in (arg if isinstance(arg, list | tuple) else [arg])]
        sources = [x for x in flat if isinstance(x, Tensor) and x in self._known]
        if sources:
            source = max(sources, key=lambda x: x.shape[2:].numel())  # not a gate that is broadcast
            step, shift = _moved(getattr(func, "__name__", ""), source, result, args, kwargs or {})
            strides, offsets = self._known[source]
            self._known[result] = strides * step, offsets + strides * shift
        return result


def _evenly(step: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return step, (step - 1) / 2


def _moved(name: str, source: Tensor, result: Tensor, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The step between the cells of `result`, and the first one's place, in those of `source`."""
    if name in _WINDOWS:
        given = dict(zip(_WINDOWS[name], args[1:], strict=False)) | kwargs
        kernel = given["weight"].shape[2:] if "weight" in given else given["kernel_size"]
        stride = np.ones(3) * (given.get("stride") or (1 if "weight" in given else kernel))
        half = np.multiply(given.get("dilation", 1), np.subtract(kernel, 1)) / 2
        padding = given.get("padding", 0)
        shift = half - (
            {"same": np.floor(half), "valid": 0}[padding] if isinstance(padding, str) else padding
        )
        return (1 / stride, -shift / stride) if "transpose" in name else (stride, shift)
    if name == "pad":
        before = [*(args[1] if len(args) > 1 else kwargs["pad"])[::2], 0, 0][:3]
        return 1, -np.array(before[::-1])
    if name == "__getitem__" and isinstance(args[1], tuple):
        index = [part for part in args[1] if part is not Ellipsis]
        at = args[1].index(Ellipsis) if Ellipsis in args[1] else len(index)
        index[at:at] = [slice(None)] * (5 - len(index))
        if all(isinstance(part, slice) for part in index):
            kept = [range(n)[part] for n, part in zip(source.shape[2:], index[2:], strict=True)]
            return np.array([r.step for r in kept]), np.array([r.start for r in kept])
    return _evenly(np.divide(source.shape[2:], result.shape[2:]))
