"""What export needs from a task: the ends of its graph."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from torch import Tensor, nn

from nas3d.artifacts.bundle import Shape, Tolerance
from nas3d.backends.runner import Feeds, Runner
from nas3d.errors import Nas3dError
from nas3d.products import product_named
from nas3d.space import Space
from nas3d.train.task import Task

TaskT = TypeVar("TaskT", bound=Task)
Size = str | Sequence[int] | None


@dataclass(frozen=True)
class Exporter(ABC, Generic[TaskT]):
    task: TaskT
    supernet: nn.Module | None = None
    """Of the space, which may limit the shapes."""

    @property
    @abstractmethod
    def outputs(self) -> Sequence[str]:
        """The names of the graph's outputs."""

    @abstractmethod
    def shape(self, size: Size = None, max_disparity: int | None = None) -> Shape:
        """A bundle's `preprocessing`; by default also the shape at which devices are profiled."""

    def validation_shape(self) -> Shape:
        """Of a graph that can take all of the task's validation data."""
        return self.shape()

    def validate(self, runner: Runner) -> dict[str, float]:
        """The task's validation metrics, of a graph of that shape."""
        raise Nas3dError(
            f"the task {self.task.name} cannot validate INT8: choose another precision"
        )

    def description(self, network: nn.Module) -> Mapping[str, object]:
        """What else the manifest of `network`'s bundle says."""
        return {}

    @abstractmethod
    def graph(self, network: nn.Module, shape: Shape) -> nn.Module:
        """`network` as it is exported."""

    @abstractmethod
    def check_inputs(self, shape: Shape) -> dict[str, Tensor]:
        """Synthetic inputs, by name, on which to compare and time a graph."""

    @abstractmethod
    def examples(self, shape: Shape, data: Path | None) -> Iterable[Feeds]:
        """A few typical inputs of the graph, which set INT8's ranges: of `data`, or the task's."""

    @abstractmethod
    def tolerances(self, expected: Feeds, precision: str) -> dict[str, Tolerance]:
        """How near to the float32 outputs `expected` a graph of that precision must come."""


def exporter_of(task: Task, space: Space | None = None) -> Exporter:
    return product_named(task.name).exporter()(task, space.supernet if space else None)
