"""What every backend offers: a loaded graph with named inputs and outputs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

Feeds = Mapping[str, np.ndarray]
PRECISIONS = ("fp32", "fp16", "int8")


@dataclass(frozen=True)
class Target:
    """Where a graph runs. Every latency is stated with one."""

    backend: str
    device: str
    precision: str
    threads: int


class Runner(ABC):
    """A backend may work on after `launch` returns; `collect` waits for it."""

    target: Target
    inputs: dict[str, np.ndarray]
    """Buffers that the backend reads quickest. Feeding these themselves saves a copy."""

    @abstractmethod
    def launch(self, feeds: Feeds) -> None: ...

    @abstractmethod
    def collect(self) -> dict[str, np.ndarray]:
        """The outputs, which are the caller's to keep."""

    def __call__(self, feeds: Feeds) -> dict[str, np.ndarray]:
        self.launch(feeds)
        return self.collect()

    def stage(self, feeds: Feeds) -> None:
        for name, buffer in self.inputs.items():
            if feeds[name] is not buffer:
                np.copyto(buffer, feeds[name])
