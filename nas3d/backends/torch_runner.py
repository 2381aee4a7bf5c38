"""Runs an ONNX graph with PyTorch: as one CUDA graph, or on a CPU with true FP16 rounding."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx.reference import ReferenceEvaluator
from torch import Tensor

from nas3d.backends.runner import Feeds, Runner, Target
from nas3d.backends.torch_operators import OPERATORS, SETTINGS_FROM
from nas3d.errors import Nas3dError

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class _Step(NamedTuple):
    function: Callable[..., Any]
    inputs: list[str]
    settings: list[Any]
    outputs: list[str]


class TorchGraph:
    """A graph as a function from named tensors to named tensors."""

    def __init__(self, model: bytes, device: torch.device) -> None:
        graph = onnx.load_from_string(model).graph
        self.on_host = not {node.op_type for node in graph.node} <= set(OPERATORS)
        """Whether ONNX's own reference runs some nodes, which a CUDA graph cannot record."""
        self.inputs = {x.name: _zeros(x.type.tensor_type) for x in graph.input}
        self._outputs = [output.name for output in graph.output]
        arrays = {item.name: onnx.numpy_helper.to_array(item) for item in graph.initializer}
        self._constants: dict[str, Any] = {"": None}
        for name, array in arrays.items():
            layout = _CHANNELS_LAST.get(array.ndim) if array.dtype == np.float16 else None
            self._constants[name] = torch.tensor(array).to(device, memory_format=layout)

        self._steps: list[_Step] = []
        for node in graph.node:
            count = SETTINGS_FROM.get(node.op_type, len(node.input))
            settings = [arrays[name].tolist() if name else None for name in node.input[count:]]
            if node.op_type in OPERATORS:
                function = partial(OPERATORS[node.op_type], **_attributes(node))
            else:
                function = partial(_by_reference, node)
            step = _Step(function, node.input[:count], settings, list(node.output))
            if all(name in self._constants for name in step.inputs):
                _take(step, self._constants)
            else:
                self._steps.append(step)
        self._last_use = {name: i for i, step in enumerate(self._steps) for name in step.inputs}

    @torch.no_grad()
    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        values = self._constants | dict(inputs)
        for index, step in enumerate(self._steps):
            _take(step, values)
            for name in step.inputs:
                if self._last_use[name] == index and name not in self._outputs:
                    values.pop(name, None)
        return {name: values[name] for name in self._outputs}


def _zeros(kind: Any) -> Tensor:
    shape = [side.dim_value for side in kind.shape.dim]
    return torch.from_numpy(np.zeros(shape, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)))


def _by_reference(node: onnx.NodeProto, *inputs: Tensor | None) -> tuple[Tensor, ...]:
    tensors = {name: x for name, x in zip(node.input, inputs, strict=True) if x is not None}
    feeds = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
    outputs = ReferenceEvaluator(node, opsets={"": 17}).run(None, feeds)
    return tuple(torch.tensor(x).to(next(iter(tensors.values())).device) for x in outputs)


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    found = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
    plain = {name: x.decode() if isinstance(x, bytes) else x for name, x in found.items()}
    return {name: x for name, x in plain.items() if name != "auto_pad"}


def _take(step: _Step, values: dict[str, Any]) -> None:
    result = step.function(*(values[name] for name in step.inputs), *step.settings)
    values.update(zip(step.outputs, result if isinstance(result, tuple) else [result], strict=True))


class TorchRunner(Runner):
    def __init__(self, model: bytes, target: Target, device: str) -> None:
        self.target = target
        self._device = torch.device(device)
        self._function, on_gpu = TorchGraph(model, self._device), self._device.type == "cuda"
        self._staged = {
            name: zeros.pin_memory() if on_gpu else zeros
            for name, zeros in self._function.inputs.items()
        }
        self.inputs = {name: tensor.numpy() for name, tensor in self._staged.items()}
        self._outputs: dict[str, Tensor] = {}
        self._graph = None
        try:
            self(self.inputs)
        except (RuntimeError, TypeError, ValueError, LookupError, NotImplementedError) as error:
            raise Nas3dError(
                f"the torch backend cannot run this graph ({error}): choose another --backend"
            ) from error
        if on_gpu and not self._function.on_host:
            self._graph = self._capture()

    def __call__(self, feeds: Feeds) -> dict[str, np.ndarray]:
        self.stage(feeds)
        if self._graph is not None:
            self._graph.replay()
            torch.cuda.current_stream().synchronize()
        else:
            threads = torch.get_num_threads()
            torch.set_num_threads(self.target.threads)
            try:
                self._outputs = self._run()
            finally:
                torch.set_num_threads(threads)
        return {name: tensor.cpu().numpy().copy() for name, tensor in self._outputs.items()}

    def _run(self) -> dict[str, Tensor]:
        staged = self._staged.items()
        return self._function({name: x.to(self._device, non_blocking=True) for name, x in staged})

    def _capture(self) -> torch.cuda.CUDAGraph:
        """Copies and kernels, recorded once. A first run, not recorded, sets them up."""
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            self._outputs = {
                n: torch.empty(x.shape, pin_memory=True) for n, x in self._run().items()
            }
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            for name, tensor in self._run().items():
                self._outputs[name].copy_(tensor.contiguous(), non_blocking=True)
        return graph
