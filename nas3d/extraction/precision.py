"""Puts FP16 or INT8 into an ONNX graph. Its ends and its sensitive nodes stay as they are."""

from __future__ import annotations

import logging
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
from onnxruntime import quantization
from onnxruntime.transformers.onnx_model import OnnxModel

from nas3d.backends.runner import Feeds
from nas3d.backends.tensorrt_builder import KEPT_IN_FLOAT32

_NARROW = 16  # output channels
_HEAVY = {"Conv", "ConvTranspose", "MatMul", "Gemm"}
_HARMLESS = {
    "Add", "Mul", "Relu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh",
    "BatchNormalization", "MaxPool", "AveragePool", "Resize", "Pad", "Concat", "Split", "Slice",
    "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Expand", "Tile", "Gather",
    "GatherElements", "DepthToSpace", "ArgMax", "Identity",
}  # fmt: skip
_INTEGER = {
    "Add",
    "Mul",
    "Relu",
    "Sigmoid",
    "Transpose",
    "Reshape",
    "Resize",
    "Concat",
    "MaxPool",
    "AveragePool",
}


def to_fp16(model: bytes) -> bytes:
    """Convolutions and matrix products run in half precision, and so does what harmlessly follows.

    A square, a sum over an axis, a division or a softmax runs in float32, and so does all that
    follows it, up to the next convolution. That keeps pixel positions and disparities exact.
    """
    proto = onnx.load_from_string(model)
    exact = {item.name for item in proto.graph.initializer}
    half: set[str] = set()
    kept = []
    for node in proto.graph.node:
        inputs = [name for name in node.input if name and name not in exact]
        if node.op_type.startswith("Gather"):
            inputs = inputs[:1]
        squares = node.op_type == "Mul" and node.input[0] == node.input[1]
        follows = node.op_type in _HARMLESS and not squares and set(inputs) <= half
        if node.op_type in _HEAVY or (follows and inputs):
            half.update(node.output if node.op_type != "ArgMax" else ())
        else:
            node.name = KEPT_IN_FLOAT32 + node.name
            kept.append(node.name)
    converted = OnnxModel(proto)
    with _quiet():
        converted.convert_float_to_float16(
            use_symbolic_shape_infer=False, keep_io_types=True, node_block_list=kept
        )
    # ONNX Runtime 1.30 repeats a cast for each of its readers, under one name.
    nodes = {tuple(node.output): node for node in converted.nodes()}
    converted.graph().ClearField("node")
    converted.add_nodes(nodes.values())
    converted.topological_sort(is_deterministic=True)
    return _checked(converted.model)


def to_tensorrt_int8(model: bytes, examples: Iterable[Feeds]) -> bytes:
    """Quantises convolutions' inputs and weights, symmetrically, to the ranges of `examples`.

    The convolutions that read raw pixels or costs, and those that give the result, are left alone.
    """
    proto = onnx.load_from_string(model)
    _unshare_weights(proto.graph)
    return _quantised(
        proto,
        examples,
        op_types_to_quantize=["Conv"],
        nodes_to_exclude=_sensitive_convolutions(proto.graph, least_channels=16),
        extra_options={
            "ActivationSymmetric": True,
            "WeightSymmetric": True,
            "QuantizeBias": False,  # TensorRT rejects INT32 biases
            "AddQDQPairToWeight": True,
            "DedicatedQDQPair": True,
            "OpTypesToExcludeOutputQuantization": ["Conv"],
        },
    )


def to_cpu_int8(model: bytes, examples: Iterable[Feeds]) -> bytes:
    """Much the same convolutions, with their outputs and all between them in integers too.

    Weights have 7 bits, as x86 processors without VNNI overflow on 8.
    """
    proto = onnx.load_from_string(model)
    _unshare_weights(proto.graph)
    if not (names := _integer_nodes(proto.graph)):
        return model
    _drop_idle_pools(proto.graph, names)
    return _quantised(
        proto,
        examples,
        op_types_to_quantize=["Conv", *_INTEGER],
        nodes_to_quantize=names,
        activation_type=quantization.QuantType.QUInt8,
        reduce_range=True,
    )


def _quantised(proto: onnx.ModelProto, examples: Iterable[Feeds], **options: Any) -> bytes:
    with tempfile.TemporaryDirectory() as folder, _quiet():
        source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        source.write_bytes(proto.SerializeToString())
        quantization.quantize_static(
            source, result, _Examples(examples), per_channel=True, **options
        )
        return _checked(onnx.load(result))


def _integer_nodes(graph: onnx.GraphProto) -> list[str]:
    """The convolutions that are not sensitive, and the simple nodes from one of them to another."""
    sensitive = set(_sensitive_convolutions(graph, least_channels=4, only_heads=True))
    heavy = {node.name for node in graph.node if node.op_type == "Conv"} - sensitive
    constants = {"", *(item.name for item in graph.initializer)}
    needed: set[str] = set()
    for node in reversed(graph.node):
        if node.name in heavy or (node.op_type in _INTEGER and needed.intersection(node.output)):
            needed.update(node.input)
    integers, names = set[str](), []
    for node in graph.node:
        follows = node.op_type in _INTEGER and set(node.input) - constants <= integers
        if node.name in heavy or (follows and (node.op_type == "Relu" or node.output[0] in needed)):
            integers.update(node.output)
            names.append(node.name)
    return names


def _drop_idle_pools(graph: onnx.GraphProto, names: list[str]) -> None:
    """A pool of one pixel only steers ONNX Runtime's float kernels, and is slow in integers."""
    same: dict[str, str] = {}
    for node in list(graph.node):
        node.input[:] = [same.get(name, name) for name in node.input]
        sizes = [a.ints for a in node.attribute if a.name in ("kernel_shape", "strides")]
        idle = node.op_type == "AveragePool" and all(set(size) == {1} for size in sizes)
        if idle and node.name in names:
            same[node.output[0]] = node.input[0]
            graph.node.remove(node)


def _unshare_weights(graph: onnx.GraphProto) -> None:
    """Give each convolution its own kernel: TensorRT 8 wants a Q/DQ pair for each."""
    kernels, uses = {item.name: item for item in graph.initializer}, Counter[str]()
    for node in (node for node in graph.node if node.op_type == "Conv"):
        if (name := node.input[1]) in kernels and uses[name]:
            copy = graph.initializer.add()
            copy.CopyFrom(kernels[name])
            node.input[1] = copy.name = f"{name}.{uses[name]}"
        uses[name] += 1


def _sensitive_convolutions(
    graph: onnx.GraphProto, least_channels: int, only_heads: bool = False
) -> list[str]:
    """Those with few inputs, and the last before a result, or of these the pointwise and narrow."""
    shapes = {item.name: item.dims for item in graph.initializer}
    final, names = {output.name for output in graph.output}, []
    for node in reversed(graph.node):
        gives_result = not final.isdisjoint(node.output)
        if node.op_type == "Conv":
            outputs, inputs, *kernel = shapes.get(node.input[1], (0, 0, 1))
            is_head = max(kernel) == 1 or outputs < _NARROW or not only_heads
            if (gives_result and is_head) or inputs < least_channels:
                names.append(node.name)
        elif gives_result:
            final.update(node.input)
    return names


class _Examples(quantization.CalibrationDataReader):
    def __init__(self, examples: Iterable[Feeds]) -> None:
        self._examples = iter(examples)

    def get_next(self) -> Feeds | None:
        return next(self._examples, None)


def _checked(model: onnx.ModelProto) -> bytes:
    del model.graph.value_info[:], model.metadata_props[:]
    onnx.checker.check_model(model)
    return model.SerializeToString()


@contextmanager
def _quiet() -> Iterator[None]:
    """ONNX Runtime's tools give advice through the root logger, which also sets that one up."""
    root = logging.getLogger()
    level, handler = root.level, logging.NullHandler()
    root.setLevel(logging.ERROR)
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
        root.setLevel(level)
