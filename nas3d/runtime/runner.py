"""Runs an ONNX graph on a named backend, and times it."""

from __future__ import annotations

import platform
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime

from nas3d.errors import Nas3dError

Feeds = Mapping[str, np.ndarray]
PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


@dataclass(frozen=True)
class Target:
    """Where a graph runs. Every latency is stated with one."""

    backend: str
    device: str
    precision: str
    threads: int


def local_target(backend: str = "cpu", threads: int = 1) -> Target:
    name = backend.lower().removeprefix("onnxruntime-")
    if name not in PROVIDERS:
        raise Nas3dError(f"unknown backend '{backend}'; the backends are {', '.join(PROVIDERS)}")
    if threads < 1:
        raise Nas3dError(f"threads must be at least 1, not {threads}")
    _require(name, onnxruntime.get_available_providers())
    device = _processor() if name == "cpu" else f"CUDA device 0 beside {_processor()}"
    return Target(f"onnxruntime-{name}", device, "fp32", threads)


def _require(name: str, available: list[str]) -> None:
    if PROVIDERS[name] not in available:
        raise Nas3dError(
            f"backend {name} needs {PROVIDERS[name]}, and ONNX Runtime has only "
            f"{', '.join(available)} here"
        )


@cache
def _processor() -> str:
    linux = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", linux.read_text()) if linux.exists() else None
    return model[1] if model else platform.processor() or platform.machine()


class Runner(ABC):
    """A loaded graph. A backend may work on after `launch` returns; `collect` waits for it."""

    target: Target

    @abstractmethod
    def launch(self, feeds: Feeds) -> None: ...

    @abstractmethod
    def collect(self) -> list[np.ndarray]: ...

    def __call__(self, feeds: Feeds) -> list[np.ndarray]:
        self.launch(feeds)
        return self.collect()


class OnnxRunner(Runner):
    def __init__(self, model: bytes, target: Target) -> None:
        self.target = target
        name = target.backend.removeprefix("onnxruntime-")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = target.threads
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(model, options, providers=[PROVIDERS[name]])
        self._session.disable_fallback()
        _require(name, self._session.get_providers())  # a provider that fails to start is dropped
        self._outputs: list[np.ndarray] = []

    def launch(self, feeds: Feeds) -> None:
        self._outputs = self._session.run(None, dict(feeds))

    def collect(self) -> list[np.ndarray]:
        return self._outputs
