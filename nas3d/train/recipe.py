"""A task that has its own way through a search, built from the strategies here."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import nn

from nas3d.artifacts.run import Plan
from nas3d.space import Arch
from nas3d.train.config import Config
from nas3d.train.task import Task


@dataclass(frozen=True)
class Recipe(Task):
    @abstractmethod
    def search(self, config: Config, plan: Plan, deadline: float) -> Mapping[str, object]:
        """Train in the run's folder, or resume there, and return the run's results.

        With `minutes`, the plan has no steps, and the `deadline` is on the monotonic clock.
        """

    @abstractmethod
    def networks(self, config: Config) -> Iterator[tuple[Arch, nn.Module]]:
        """Those of a finished run, from the most accurate down, with their main architectures.

        A network may join several architectures.
        """
