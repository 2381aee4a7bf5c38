"""What the trainer and the extractor need from a task. They know no task by name."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from nas3d.runtime.parity import Tolerance
from nas3d.runtime.runner import Feeds
from nas3d.space import Arch, Space

Batch = dict[str, Tensor]
Size = str | Sequence[int] | None


class Task(ABC):
    name: ClassVar[str]
    objective: ClassVar[str]
    """The main validation figure."""
    outputs: ClassVar[tuple[str, ...]]
    """The names of an exported graph's outputs."""
    Options: ClassVar[type[Any]]
    """A dataclass of the task's own config keys."""
    bf16_on_cpu: ClassVar[bool] = True
    space_needs_data: ClassVar[bool] = False

    def __init__(self, options: Any, seed: int, data: Iterable[Path] = ()) -> None:
        self.options, self.seed, self.data = options, seed, list(data)
        self.folder: Path | None = None
        """The run that `prepare` filled, if there is one."""

    # Data

    @abstractmethod
    def prepare(self, run: Path, minutes: float | None, device: torch.device) -> None:
        """Store in a new run what it needs to outlive its data."""

    @abstractmethod
    def seen(self, salt: str) -> dict[str, Any]:
        """The salted `hashes` of what trains or validates, and whatever else identifies `data`."""

    @abstractmethod
    def training_batch(self, step: int, half: int | None = None) -> Batch:
        """Depends on the seed and its arguments alone. Halves 0 and 1 share no patient or scene."""

    @abstractmethod
    def calibration_batches(self) -> Iterable[Batch]: ...

    @abstractmethod
    def validation_batches(self) -> Iterable[Batch]: ...

    def replace_lost_data(self, data: Path) -> bool:
        """If the run no longer has what `prepare` stored, use `data` instead and say so."""
        return False

    def has_labels(self, batch: Batch) -> bool:
        return True

    def calibrate_as(self, other: Task) -> None:  # noqa: B027
        """Store `other`'s calibration batches in place of the run's own, if the task can."""

    @abstractmethod
    def epoch_steps(self) -> float:
        """Batches in one pass over the training data."""

    def lighter(self) -> dict[str, Any]:
        """Changes to the options that make a batch cheaper, if any are left."""
        return {}

    def batch_elements(self) -> int:
        """The pixels or voxels in a training batch, for a task that can be `lighter`."""
        raise NotImplementedError

    def most_steps(self) -> float:
        """Past this, a time budget would only let one network learn its data by heart."""
        return math.inf

    def folds(self) -> list[Task]:
        """The task once for each test set that it has. The first is the task itself."""
        return [self]

    # Networks

    def space_arguments(self) -> dict[str, Any]:
        """What this task's spaces are built with."""
        return {}

    @abstractmethod
    def run(self, network: nn.Module, batch: Batch) -> Any: ...

    @abstractmethod
    def loss(
        self,
        output: Any,
        batch: Batch,
        teacher: Any = None,
        distill: float = 0,
        weights: Sequence[float] = (),
    ) -> Tensor:
        """`teacher` is a larger network's output, and `distill` its share of the target.

        `weights` are for a network that gives its result in several stages.
        """

    @abstractmethod
    def figures(self, outputs: Iterable[tuple[Any, Batch]]) -> dict[str, float]: ...

    def error(self, figures: dict[str, float]) -> float:
        """The one number, from a network's validation figures, that search lowers."""
        return figures[self.objective]

    def subnet(self, space: Space, arch: Arch, batches: Iterable[Batch] | None = None) -> nn.Module:
        return space.extract(arch, batches or self.calibration_batches(), self.apply)

    @torch.no_grad()
    def apply(self, network: nn.Module, batch: Batch) -> Any:
        return self.run(network, moved(batch, next(network.parameters()).device))

    def infer(self, network: nn.Module, batch: Batch) -> Any:
        """The output that users will get from an extracted `network`."""
        return self.apply(network, batch)

    def validate(self, network: nn.Module) -> dict[str, float]:
        return self.figures((self.infer(network, b), b) for b in self.validation_batches())

    def test(self, networks: Sequence[nn.Module]) -> dict[str, Any]:
        """Results on data held out of everything, given each fold's finished network."""
        return {}

    # Graphs

    @abstractmethod
    def shape(self, size: Size = None, max_disparity: int | None = None) -> dict[str, Any]:
        """A bundle's `preprocessing`; by default also the shape at which devices are profiled."""

    def description(self, space: Space) -> dict[str, Any]:
        """What else a bundle's manifest says."""
        return {}

    @abstractmethod
    def graph(self, network: nn.Module, shape: dict[str, Any]) -> nn.Module:
        """`network` as it is exported."""

    @abstractmethod
    def check_inputs(self, shape: dict[str, Any]) -> dict[str, Tensor]:
        """Synthetic inputs, by name, on which to compare and time a graph."""

    @abstractmethod
    def examples(self, shape: dict[str, Any], data: Path | None) -> Iterable[Feeds]:
        """A few typical inputs of the graph, which set INT8's ranges: of `data`, or the task's."""

    @abstractmethod
    def tolerances(self, expected: Feeds, precision: str) -> dict[str, Tolerance]:
        """How near to the float32 outputs `expected` a graph of that precision must come."""


def moved(batch: Batch, device: torch.device) -> Batch:
    """`batch` on `device`. Single numbers stay on the CPU, where reading them costs nothing."""
    return {name: t.to(device, non_blocking=True) if t.ndim else t for name, t in batch.items()}


def spread(items: list, most: int) -> list:
    """At most `most` of `items`, evenly spaced."""
    return items[:: -(-len(items) // most) or 1]
