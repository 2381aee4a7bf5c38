"""ONNX's operators of opset 17 in PyTorch, for graphs whose shapes are all static.

Each takes a node's inputs in order, and its attributes by name.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional as F

Numbers = Sequence[int]
# From this input on, an operator's inputs are constants that it takes as plain numbers.
SETTINGS_FROM = dict.fromkeys(
    ("Clip", "Expand", "Pad", "ReduceSum", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Tile",
     "TopK", "Unsqueeze"),
    1,
)  # fmt: skip
_SAME_NAME = (
    "Abs", "Add", "Ceil", "Cos", "Erf", "Exp", "Floor", "Greater", "Less", "Log", "Mul", "Neg",
    "Pow", "Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin", "Sqrt", "Sub", "Tanh", "Where",
)  # fmt: skip
_TYPES = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.BOOL: torch.bool,
}


def _accumulated(function: Callable[..., Tensor], *tensors: Any, **options: Any) -> Tensor:
    """On a CPU, does with half-precision numbers what a GPU does: sums in float32, then rounds."""
    if tensors[0].is_cuda or tensors[0].dtype != torch.float16:
        return function(*tensors, **options)
    return function(*(None if t is None else t.float() for t in tensors), **options).half()


def _conv(name: str, x: Tensor, weight: Tensor, bias: Tensor | None = None, **given: Any) -> Tensor:
    rank = x.ndim - 2
    options = {
        "stride": given.get("strides", 1),
        "padding": given.get("pads", [0] * rank)[:rank],
        "dilation": given.get("dilations", 1),
        "groups": given.get("group", 1),
    }
    if "output_padding" in given:
        options["output_padding"] = given["output_padding"]
    elif (pads := given.get("pads", []))[:rank] != pads[rank:]:
        x, options["padding"] = _pad(x, [0, 0, *pads[:rank], 0, 0, *pads[rank:]]), 0
    return _accumulated(getattr(F, f"{name}{rank}d"), x, weight, bias, **options)


def _pool(name: str, x: Tensor, kernel_shape: Numbers, **given: Any) -> Tensor:
    rank = x.ndim - 2
    options = {"ceil_mode": bool(given.get("ceil_mode"))}
    if name == "avg":
        options["count_include_pad"] = bool(given.get("count_include_pad"))
    window = kernel_shape, given.get("strides", 1), given.get("pads", [0] * rank)[:rank]
    return _accumulated(lambda x: getattr(F, f"{name}_pool{rank}d")(x, *window, **options), x)


def _pad(x: Tensor, pads: Numbers, value: float | None = None, mode: str = "constant") -> Tensor:
    sides = [pads[axis + end] for axis in reversed(range(x.ndim)) for end in (0, x.ndim)]
    if mode == "constant":
        return F.pad(x, sides, value=value)
    return F.pad(x, sides[:-4], "replicate" if mode == "edge" else mode)


def _slice(x: Tensor, starts: Numbers, ends: Numbers, *rest: Numbers) -> Tensor:
    axes = rest[0] if rest else range(len(starts))
    steps = rest[1] if len(rest) > 1 else [1] * len(starts)
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        picked = range(x.shape[axis])[slice(*bounds)]
        first, last = sorted((picked[0], picked[-1])) if picked else (0, -1)
        x = x[(slice(None),) * (axis % x.ndim) + (slice(first, last + 1, abs(picked.step)),)]
        x = x.flip(axis) if picked.step < 0 else x
    return x


def _resize(x: Tensor, _: Any, scales: Any = None, sizes: Any = None, **given: Any) -> Tensor:
    size = sizes or [int(side * scale) for side, scale in zip(x.shape, scales, strict=True)]
    if given["mode"] == "nearest":
        return F.interpolate(x, size[2:])
    mode = "bicubic" if given["mode"] == "cubic" else ("", "bi", "tri")[x.ndim - 3] + "linear"
    corners = given.get("coordinate_transformation_mode") == "align_corners"
    return F.interpolate(x, size[2:], mode=mode, align_corners=corners)


def _gather(x: Tensor, index: Tensor, axis: int = 0) -> Tensor:
    axis %= x.ndim
    picked = x.index_select(axis, index.flatten() % x.shape[axis])
    return picked.reshape(*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])


def _along(values: Tensor, x: Tensor, axis: int) -> Tensor:
    return values.view(-1, *[1] * (x.ndim - 1 - axis)) if values.ndim else values


def _reduce(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axes=None, keepdims=1, **_: function(x, dim=axes, keepdim=bool(keepdims))


def _gemm(a: Tensor, b: Tensor, c: Any = 0, **given: Any) -> Tensor:
    a, b = (m.T if given.get(flag) else m for m, flag in ((a, "transA"), (b, "transB")))
    return given.get("alpha", 1) * _accumulated(torch.matmul, a, b) + given.get("beta", 1) * c


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME},
    "And": operator.and_,
    "ArgMax": lambda x, axis=0, keepdims=1, **_: x.argmax(axis, bool(keepdims)),
    "AveragePool": partial(_pool, "avg"),
    "BatchNormalization": lambda x, scale, shift, mean, variance, epsilon=1e-5, **_: F.batch_norm(
        x, mean, variance, scale, shift, eps=epsilon
    ),
    "Cast": lambda x, to: x.to(_TYPES[to]),
    "Clip": lambda x, low=None, high=None: x.clamp(low, high),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": partial(_conv, "conv"),
    "ConvTranspose": partial(_conv, "conv_transpose"),
    "DepthToSpace": lambda x, blocksize, mode: F.pixel_shuffle(x, blocksize),  # exported as CRD
    "DequantizeLinear": lambda x, scale, _=None, axis=1: x * _along(scale, x, axis),
    "Div": lambda a, b: a.div(b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Equal": operator.eq,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": _gather,
    "GatherElements": lambda x, index, axis=0: x.gather(axis, index),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.ndim)), keepdim=True),
    "GridSample": lambda x, grid, mode="bilinear", padding_mode="zeros", align_corners=0: (
        F.grid_sample(x, grid, mode, padding_mode, bool(align_corners))
    ),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": F.hardswish,
    "Identity": lambda x: x,
    "InstanceNormalization": lambda x, scale, shift, epsilon=1e-5: F.instance_norm(
        x, weight=scale, bias=shift, eps=epsilon
    ),
    "LayerNormalization": lambda x, scale, shift=None, axis=-1, epsilon=1e-5, **_: F.layer_norm(
        x, x.shape[axis:], scale, shift, epsilon
    ),
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "MatMul": partial(_accumulated, torch.matmul),
    "Max": lambda *xs: reduce(torch.maximum, xs),
    "MaxPool": partial(_pool, "max"),
    "Min": lambda *xs: reduce(torch.minimum, xs),
    "Not": operator.invert,
    "Pad": _pad,
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    # Symmetric INT8 only, which is all that TensorRT takes. The whole numbers stay floats.
    "QuantizeLinear": lambda x, scale, _=None, axis=1: (
        (x / _along(scale, x, axis)).round().clamp(-128, 127)
    ),
    "ReduceL2": _reduce(torch.linalg.vector_norm),
    "ReduceMax": _reduce(torch.amax),
    "ReduceMean": _reduce(torch.mean),
    "ReduceSum": _reduce(torch.sum),
    "Reshape": lambda x, shape, **_: x.reshape([n or x.shape[i] for i, n in enumerate(shape)]),
    "Resize": _resize,
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Split": lambda x, sizes, axis=0: x.split(sizes, axis),
    "Squeeze": lambda x, axes: x.squeeze(axes),
    "Tile": lambda x, repeats: x.repeat(repeats),
    "TopK": lambda x, k, axis=-1, largest=1, **_: tuple(x.topk(k[0], axis, bool(largest))),
    "Transpose": lambda x, perm: x.permute(perm),
    "Unsqueeze": lambda x, axes: reduce(torch.unsqueeze, sorted(axes), x),
}
