"""What training needs from a task."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from nas3d.artifacts.seen import Seen
from nas3d.space import Arch, Space

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Task(ABC):
    options: Any
    seed: int
    data: tuple[Path, ...] = ()
    folder: Path | None = None
    """The run that `prepare` filled, if there is one."""

    name: ClassVar[str]
    objective: ClassVar[str]
    """The main validation metric."""
    Options: ClassVar[type[Any]]
    """A dataclass of the task's own config keys."""
    bf16_on_cpu: ClassVar[bool] = True
    space_needs_data: ClassVar[bool] = False
    keeps_training_data: ClassVar[bool] = False
    """Whether `prepare` stores enough to train again without `data`."""

    @classmethod
    def for_space(cls, space: str) -> type[Task]:
        """The kind of task that searches the space of that name."""
        return cls

    def with_options(self, changes: Mapping[str, object]) -> Task:
        return replace(self, options=replace(self.options, **changes))

    # Data

    @abstractmethod
    def prepare(self, run: Path, minutes: float | None, device: torch.device) -> None:
        """Store in a new run what it needs to outlive its data."""

    @abstractmethod
    def seen(self, salt: str) -> Seen:
        """Digests, with that `salt`, of what trains or validates."""

    @abstractmethod
    def training_batch(self, step: int, half: int | None = None) -> Batch:
        """Depends on the seed and its arguments alone. Halves 0 and 1 share no patient or scene."""

    @abstractmethod
    def calibration_batches(self) -> Iterable[Batch]: ...

    @abstractmethod
    def validation_batches(self) -> Iterable[Batch]: ...

    def with_replaced_data(self, data: tuple[Path, ...]) -> Task | None:
        """If the run has lost what `prepare` stored, the task on `data` instead."""
        return None

    def has_labels(self, batch: Batch) -> bool:
        return True

    def calibrated_as(self, other: Task) -> Task:
        """Store `other`'s calibration batches in place of the run's own, if the task can."""
        return self

    @abstractmethod
    def epoch_steps(self) -> float:
        """Batches in one pass over the training data."""

    def lighter(self) -> Mapping[str, object]:
        """Changes to the options that make a batch cheaper, if any are left."""
        return {}

    def batch_elements(self) -> int:
        """The pixels or voxels in a training batch, for a task that can be `lighter`."""
        raise NotImplementedError

    def most_steps(self) -> float:
        """Past this, a time budget would only let one network learn its data by heart."""
        return math.inf

    def folds(self) -> Sequence[Task]:
        """The task once for each test set that it has. The first is the task itself."""
        return [self]

    # Networks

    def space_arguments(self) -> Mapping[str, object]:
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
    def metrics(self, outputs: Iterable[tuple[Any, Batch]]) -> dict[str, float]: ...

    def error(self, metrics: dict[str, float]) -> float:
        """The one number, from a network's validation metrics, that search lowers."""
        return metrics[self.objective]

    def unlearnt(self, metrics: dict[str, float]) -> str | None:
        """What to tell the user, if these validation metrics are no better than a constant's."""
        return None

    def subnet(self, space: Space, arch: Arch, batches: Iterable[Batch] | None = None) -> nn.Module:
        return space.extract(arch, batches or self.calibration_batches(), self.apply)

    @torch.no_grad()
    def apply(self, network: nn.Module, batch: Batch) -> Any:
        return self.run(network, moved(batch, next(network.parameters()).device))

    def infer(self, network: nn.Module, batch: Batch) -> Any:
        """The output that users will get from an extracted `network`."""
        return self.apply(network, batch)

    def validate(self, network: nn.Module) -> dict[str, float]:
        return self.metrics((self.infer(network, b), b) for b in self.validation_batches())

    def test(self, networks: Sequence[nn.Module]) -> Mapping[str, object]:
        """Results on data held out of everything, given each fold's finished network."""
        return {}


def moved(batch: Batch, device: torch.device) -> Batch:
    """`batch` on `device`. Single numbers stay on the CPU, where reading them costs nothing."""
    return {name: t.to(device, non_blocking=True) if t.ndim else t for name, t in batch.items()}
