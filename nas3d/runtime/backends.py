"""The backends by name, and which of them this machine can run."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import onnxruntime

from nas3d.errors import Nas3dError, needing_train_extra
from nas3d.runtime import hardware, tensorrt_builder
from nas3d.runtime.onnx_runner import PROVIDERS, OnnxRunner, require_provider
from nas3d.runtime.runner import PRECISIONS, Runner, Target
from nas3d.runtime.tensorrt_runner import TensorRtRunner, cuda_runtime

TENSORRT, CPU, EMULATOR = "tensorrt", "onnxruntime-cpu", "torch-cpu"
FASTEST_FIRST = (TENSORRT, "torch-cuda", "onnxruntime-cuda", CPU, EMULATOR)
_SHORT_NAMES = {"cpu": CPU, "cuda": "onnxruntime-cuda", "torch": "torch-cuda", "trt": TENSORRT}


def local_target(backend: str | None = None, threads: int = 1, precision: str = "fp32") -> Target:
    """`backend` on this machine. None and "auto" mean the fastest that it has."""
    name = (backend or "auto").lower()
    if name == "auto":
        name = next(n for n in FASTEST_FIRST if not obstacle(n)) if hardware.gpu() else CPU
    name = _SHORT_NAMES.get(name, name)
    if name not in FASTEST_FIRST:
        known = ", ".join(("auto", *_SHORT_NAMES, *FASTEST_FIRST))
        raise Nas3dError(f"unknown backend '{backend}'; the backends are {known}")
    if threads < 1:
        raise Nas3dError(f"threads must be at least 1, not {threads}")
    if error := obstacle(name):
        raise error
    device = hardware.processor() if name.endswith("-cpu") else str(hardware.gpu())
    return Target(name, device, precision_named(precision), threads)


def precision_named(name: str) -> str:
    if name.lower() not in PRECISIONS:
        raise Nas3dError(f"precision must be one of {', '.join(PRECISIONS)}, not '{name}'")
    return name.lower()


def obstacle(backend: str) -> Nas3dError | None:
    """Why this machine cannot run `backend`, if it cannot."""
    try:
        if backend in PROVIDERS:
            require_provider(backend, onnxruntime.get_available_providers())
        if not backend.endswith("-cpu") and not hardware.gpu():
            raise Nas3dError(f"{backend} needs an NVIDIA GPU and its driver, and there is none")
        if backend == TENSORRT:
            tensorrt_builder.tensorrt(), cuda_runtime()
        elif backend.startswith("torch"):
            _torch_runner().require_device(backend)
    except Nas3dError as error:
        return error
    return None


def open_runner(model: bytes, target: Target) -> Runner:
    """The ONNX graph `model`, loaded. TensorRT has to build an engine first."""
    if target.backend == TENSORRT:
        return TensorRtRunner(tensorrt_builder.build_plan(model, target), target)
    make: Callable[[bytes, Target], Runner] = (
        OnnxRunner if target.backend in PROVIDERS else _torch_runner().TorchRunner
    )
    return make(model, target)


def conditions(target: Target) -> dict[str, Any]:
    """What decides a time on this machine, besides `target`."""
    library = target.backend.partition("-")[0]
    if library == TENSORRT:
        version = tensorrt_builder.version()
    else:
        version = importlib.import_module(library).__version__
    return {"power_mode": hardware.power_mode(), "versions": {library: str(version)}}


def _torch_runner() -> Any:
    # By name, as everything else in `runtime` runs without torch.
    with needing_train_extra("the torch backend"):
        return importlib.import_module("nas3d.export.torch_runner")
