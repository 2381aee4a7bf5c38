"""What every backend offers: a record of itself, and graphs loaded as runners."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass
from typing import cast

import numpy as np

from nas3d.artifacts.bundle import Bundle, TargetRecord

Feeds = Mapping[str, np.ndarray]
PRECISIONS = ("fp32", "fp16", "int8")


@dataclass(frozen=True)
class Target:
    """Where a graph runs. Every latency is stated with one."""

    backend: str
    device: str
    precision: str
    threads: int

    def record(self) -> TargetRecord:
        return cast(TargetRecord, asdict(self))


class Runner(ABC):
    target: Target
    inputs: dict[str, np.ndarray]
    """Buffers that the backend reads quickest. Feeding these themselves saves a copy."""

    @abstractmethod
    def __call__(self, feeds: Feeds) -> dict[str, np.ndarray]:
        """The outputs, once the device has finished them. They are the caller's to keep."""

    def stage(self, feeds: Feeds) -> None:
        for name, buffer in self.inputs.items():
            if feeds[name] is not buffer:
                np.copyto(buffer, feeds[name])


@dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    alias: str = ""
    on_gpu: bool = False
    automatic: bool = True
    """Whether it may be the default."""
    precisions: tuple[str, ...] = ("fp32",)
    """Those in which it gains speed. It runs the others too."""
    integer_kernels: bool = False
    """Whether INT8 is written for a CPU's integer kernels, rather than as TensorRT wants it."""
    require: Callable[[], object]
    """Raises `Unavailable`, with the reason, unless it will run here."""
    versions: Callable[[], dict[str, str]]
    open: Callable[[bytes, Target], Runner]
    """Loads an ONNX graph."""
    open_bundle: Callable[[Bundle, Target], Runner] | None = None
    """In place of `open`, for a backend that keeps its own form of a bundle's graph."""
    require_operators: Callable[[Collection[str], Mapping[str, str]], None] = lambda *_: None
    """Refuses ONNX operators that a device with these `versions` lacks."""
