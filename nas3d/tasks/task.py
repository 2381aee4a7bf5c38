"""What the trainer and the extractor need from a task. They know no task by name."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from nas3d.space import Arch, Space

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Samples:
    """All the data that extraction needs: training batches for the norms, and validation ones."""

    calibration: list[Batch]
    validation: list[Batch]

    def to(self, device: torch.device) -> Samples:
        return Samples(*([moved(b, device) for b in part] for part in vars(self).values()))


class Task(ABC):
    name: ClassVar[str]
    objective: ClassVar[str]
    """The validation figure that search lowers."""
    outputs: ClassVar[tuple[str, ...]]
    """The names of an exported graph's outputs."""
    Options: ClassVar[type[Any]]
    """A dataclass of the task's own config keys."""

    def __init__(self, options: Any, seed: int, data: Iterable[Path] = ()) -> None:
        self.options, self.seed, self.data = options, seed, list(data)

    @abstractmethod
    def training_batch(self, step: int) -> Batch:
        """Depends on the seed and `step` alone, which makes resuming exact."""

    @abstractmethod
    def samples(self) -> Samples: ...

    @abstractmethod
    def files_seen(self) -> list[Path]:
        """One file for each case that trains or validates."""

    @abstractmethod
    def has_labels(self, batch: Batch) -> bool: ...

    @abstractmethod
    def run(self, network: nn.Module, batch: Batch) -> Any: ...

    @abstractmethod
    def loss(self, output: Any, batch: Batch, teacher: Any = None, distill: float = 0) -> Tensor:
        """`teacher` is a larger network's output, and `distill` its share of the target."""

    @abstractmethod
    def figures(self, outputs: Iterable[tuple[Any, Batch]]) -> dict[str, float]: ...

    @abstractmethod
    def graph(self, network: nn.Module, shape: dict[str, Any]) -> nn.Module:
        """`network` as exported for inputs of `shape`, the manifest's `preprocessing`."""

    @abstractmethod
    def check_inputs(self, shape: dict[str, Any]) -> dict[str, Tensor]:
        """Synthetic inputs, by name, on which to compare and time a graph."""

    @abstractmethod
    def probe_shape(self) -> dict[str, Any]:
        """A typical shape, at which a device's latency model is fitted."""

    @abstractmethod
    def disagreement(self, found: list[np.ndarray], expected: list[np.ndarray]) -> float:
        """How far two runs of a graph are apart. Above 1, or NaN, they are not the same model."""

    def subnet(self, space: Space, arch: Arch, samples: Samples) -> nn.Module:
        return space.extract(arch, samples.calibration, self.run)

    @torch.no_grad()
    def validate(self, network: nn.Module, samples: Samples) -> dict[str, float]:
        return self.figures((self.run(network, batch), batch) for batch in samples.validation)


def moved(batch: Batch, device: torch.device) -> Batch:
    """`batch` on `device`. Single numbers stay on the CPU, where reading them costs nothing."""
    return {name: t.to(device, non_blocking=True) if t.ndim else t for name, t in batch.items()}
