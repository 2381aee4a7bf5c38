"""How one training step uses a space."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nas3d.space import Arch, Space
from nas3d.train.schedule import Moment, Phase
from nas3d.train.task import Batch, Task


class Strategy:
    """The plain step, which trains one architecture. Searching strategies override it."""

    halves: tuple[int | None, ...] = (None,)
    """A step gets one batch from each of these parts of the training data."""

    def __init__(self, space: Space, task: Task, arch: Arch) -> None:
        self.space, self.task, self.arch = space, task, arch

    def backward(
        self, batches: Sequence[Batch], rng: np.random.Generator, cast: torch.autocast, now: Moment
    ) -> Tensor:
        """Accumulate a shard's gradients, and return its loss."""
        with cast:
            output = self.task.run(self.space.bind(self.arch), batches[0])
        loss = self.task.loss(output, batches[0], weights=now.phase.loss_weights)
        loss.backward()
        return loss.detach()

    def begin(self, phase: Phase) -> None:
        """Called before the first step of each phase but the first."""

    def learnt(self) -> list[Tensor]:
        """What gets gradients besides the supernet's weights."""
        return []

    def update(self) -> dict[str, float]:
        """Called once the weights have taken the step. Returns values for TensorBoard."""
        return {}

    def watched(self) -> dict[str, Arch]:
        """The architectures whose validation curves are drawn."""
        return {"network": self.arch}

    def state(self) -> dict[str, Tensor]:
        return {}

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        pass
