"""The backends by name, and which of them this machine can run."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace

from nas3d.artifacts.bundle import Conditions
from nas3d.backends import hardware, onnx_runner, openvino_runner, tensorrt_backend, torch_backend
from nas3d.backends.runner import PRECISIONS, Backend, Runner, Target
from nas3d.errors import Nas3dError, NotInstalled, Unavailable

TENSORRT, CPU = tensorrt_backend.BACKEND.name, onnx_runner.CPU.name
EMULATOR = torch_backend.CPU.name
BACKENDS = [  # GPUs' first, and among those the fastest
    tensorrt_backend.BACKEND,
    torch_backend.CUDA,
    onnx_runner.CUDA,
    onnx_runner.CPU,
    openvino_runner.BACKEND,
    torch_backend.CPU,
]
ReasonOf = Callable[[Backend], Unavailable | None]
log = logging.getLogger("nas3d")


def backend_named(name: str) -> Backend:
    for backend in BACKENDS:
        if name.lower() in (backend.name, backend.alias):
            return backend
    known = ["auto", *(b.alias for b in BACKENDS if b.alias), *(b.name for b in BACKENDS)]
    raise Nas3dError(f"unknown backend '{name}'; the backends are {', '.join(known)}")


def unavailable_reason(backend: Backend) -> Unavailable | None:
    try:
        if backend.on_gpu:
            hardware.require_gpu(backend.name)
        backend.require()
    except Unavailable as error:
        return error
    return None


def default_backend(reason_of: ReasonOf = unavailable_reason) -> Backend:
    """The fastest that runs here. The CPU never stands in for a GPU stack that is broken."""
    broken: list[str] = []
    for backend in (backend for backend in BACKENDS if backend.automatic):
        if broken and not backend.on_gpu:
            raise Unavailable(f"{broken[0]}. To run on the CPU instead, pass --backend cpu")
        if (reason := reason_of(backend)) is None:
            if broken:
                log.warning("%s. %s runs instead", broken[0], backend.name)
            elif hardware.gpu() and not backend.on_gpu:
                log.warning(
                    "no backend for the GPU is installed, so the CPU runs: see nas3d doctor"
                )
            return backend
        if not isinstance(reason, NotInstalled):
            broken.append(str(reason))
    raise Unavailable(broken[0] if broken else "no backend is installed", "pip install .")


def local_target(backend: str | None = None, threads: int = 1, precision: str = "fp32") -> Target:
    """`backend` on this machine. None and "auto" mean the fastest that it has."""
    if threads < 1:
        raise Nas3dError(f"threads must be at least 1, not {threads}")
    if backend is None or backend.lower() == "auto":
        chosen = default_backend()
    elif reason := unavailable_reason(chosen := backend_named(backend)):
        raise reason
    device = str(hardware.gpu()) if chosen.on_gpu else hardware.processor()
    return Target(chosen.name, device, precision_named(precision), threads)


def rival_targets(target: Target, any_backend: bool, any_precision: bool) -> list[Target]:
    """The others here that could be faster. Which of two CPU backends is depends on the graph."""
    own = backend_named(target.backend)
    backends = [own]
    if any_backend and not own.on_gpu:
        others = (b for b in BACKENDS if b.automatic and not b.on_gpu and b is not own)
        backends += [backend for backend in others if not unavailable_reason(backend)]
    rivals = [
        replace(target, backend=backend.name, precision=precision)
        for backend in backends
        for precision in (backend.precisions if any_precision else [target.precision])
    ]
    return [rival for rival in rivals if rival != target]


def precision_named(name: str) -> str:
    if name.lower() not in PRECISIONS:
        raise Nas3dError(f"precision must be one of {', '.join(PRECISIONS)}, not '{name}'")
    return name.lower()


def open_runner(model: bytes, target: Target) -> Runner:
    """The ONNX graph `model`, loaded."""
    return backend_named(target.backend).open(model, target)


def conditions(target: Target) -> Conditions:
    versions = backend_named(target.backend).versions()
    return Conditions(power_mode=hardware.power_mode(), versions=versions)
