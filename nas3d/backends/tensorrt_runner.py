"""Runs a TensorRT engine without torch: pinned buffers, and one CUDA graph for all the work."""

from __future__ import annotations

import ctypes
import importlib
import logging
import math
import weakref
from contextlib import ExitStack
from typing import Any

import numpy as np

from nas3d.backends import hardware
from nas3d.backends.runner import Feeds, Runner, Target
from nas3d.backends.tensorrt_builder import install_command, logger, tensorrt, version
from nas3d.errors import Nas3dError, Unavailable

_DRIVER_TOO_OLD = 35
_INSTALL_FOR_CUDA_12 = (
    "pip uninstall -y tensorrt tensorrt-cu13 tensorrt-cu13-bindings tensorrt-cu13-libs "
    "&& pip install tensorrt-cu12 'cuda-bindings<13'"
)
log = logging.getLogger("nas3d")


def cuda_runtime() -> Any:
    try:
        return importlib.import_module("cuda.bindings.runtime")
    except ImportError as error:
        raise Unavailable(f"TensorRT needs cuda-bindings: {error}", install_command()) from error


def require_cuda() -> None:
    """Wheels install on any driver, so only a call shows whether they suit this one."""
    try:
        status = cuda_runtime().cudaGetDeviceCount()[0]
    except RuntimeError as error:
        raise Unavailable(f"CUDA does not start: {error}", install_command()) from error
    if int(status) == _DRIVER_TOO_OLD and not hardware.jetson_linux():
        raise Unavailable("the driver is too old for these CUDA packages", _INSTALL_FOR_CUDA_12)
    if int(status):
        raise Unavailable(f"CUDA does not start: {status!r}")


class TensorRtRunner(Runner):
    def __init__(self, plan: bytes, target: Target) -> None:
        self.target, self._cuda, trt = target, cuda_runtime(), tensorrt()
        self._runtime = trt.Runtime(logger(trt))
        self._engine = engine = self._runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise Nas3dError(
                f"TensorRT {version()} cannot load the engine on {target.device}: rebuild it here"
            )
        self._context = engine.create_execution_context()
        self._owned = ExitStack()
        weakref.finalize(self, self._owned.close)
        self._stream = self._own("cudaStreamDestroy", self._call("cudaStreamCreate"))

        self.inputs, self._on_device = {}, {}
        self._outputs: dict[str, np.ndarray] = {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            shape = tuple(engine.get_tensor_shape(name))
            is_bytes = engine.get_tensor_dtype(name) == trt.DataType.UINT8
            array = (ctypes.c_uint8 if is_bytes else ctypes.c_float) * math.prod(shape)
            pinned = self._own("cudaFreeHost", self._call("cudaMallocHost", ctypes.sizeof(array)))
            buffer = np.ctypeslib.as_array(array.from_address(pinned))
            buffer[:] = 0
            is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
            (self.inputs if is_input else self._outputs)[name] = buffer.reshape(shape)
            self._on_device[name] = self._own("cudaFree", self._call("cudaMalloc", buffer.nbytes))
            self._context.set_tensor_address(name, self._on_device[name])
        self._graph = None
        self(self.inputs)  # the first call allocates, which a graph cannot record
        self._graph = self._capture()

    def __call__(self, feeds: Feeds) -> dict[str, np.ndarray]:
        self.stage(feeds)
        if self._graph is not None:
            self._call("cudaGraphLaunch", self._graph, self._stream)
        elif not self._enqueue():
            raise Nas3dError(f"TensorRT {version()} failed to run the engine; its reason is above")
        self._call("cudaStreamSynchronize", self._stream)
        return {name: buffer.copy() for name, buffer in self._outputs.items()}

    def _enqueue(self) -> bool:
        kinds, stream = self._cuda.cudaMemcpyKind, self._stream
        for name, host in self.inputs.items():
            ends = self._on_device[name], host.ctypes.data
            self._call("cudaMemcpyAsync", *ends, host.nbytes, kinds.cudaMemcpyHostToDevice, stream)
        if not self._context.execute_async_v3(int(stream)):
            return False
        for name, host in self._outputs.items():
            ends = host.ctypes.data, self._on_device[name]
            self._call("cudaMemcpyAsync", *ends, host.nbytes, kinds.cudaMemcpyDeviceToHost, stream)
        return True

    def _capture(self) -> Any:
        mode = self._cuda.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        self._call("cudaStreamBeginCapture", self._stream, mode)
        enqueued = self._enqueue()
        status, graph = self._cuda.cudaStreamEndCapture(self._stream)
        if int(status) or not enqueued:
            self._cuda.cudaGetLastError()
            log.warning("this engine cannot be a CUDA graph, so each call launches its kernels")
            return None
        self._own("cudaGraphDestroy", graph)
        return self._own("cudaGraphExecDestroy", self._call("cudaGraphInstantiate", graph, 0))

    def _call(self, function: str, *arguments: Any) -> Any:
        status, *results = getattr(self._cuda, function)(*arguments)
        if int(status):
            raise Nas3dError(f"{function} failed on {self.target.device}: {status!r}")
        return results[0] if results else None

    def _own(self, release: str, resource: Any) -> Any:
        self._owned.callback(getattr(self._cuda, release), resource)
        return resource
