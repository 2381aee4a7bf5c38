"""The elastic step: the sandwich rule with in-place distillation (Yu and Huang, ICCV 2019)."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from nas3d.errors import Nas3dError
from nas3d.space import Option, Space
from nas3d.tasks.task import Batch, Task
from nas3d.train.config import Config


class Sandwich:
    """Each batch trains the largest subnet, which then teaches the smallest and random ones."""

    def __init__(self, space: Space, task: Task, config: Config) -> None:
        self.space, self.task, self.config = space, task, config
        pinned = {name: _option(text) for name, text in config.pinned.items()}
        try:
            self.largest = space.check(space.largest() | pinned)
        except Nas3dError as error:
            raise Nas3dError(f"pinned: {error}") from error
        self.pinned = {name: self.largest[name] for name in pinned}
        self.smallest = space.smallest() | self.pinned

    def backward(self, batch: Batch, rng: np.random.Generator, autocast: torch.autocast) -> Tensor:
        """Accumulate the gradients of one step, and return its mean loss."""
        drawn = [self.space.sample(rng) | self.pinned for _ in range(self.config.random_subnets)]
        archs = [self.largest, *(a for a in (self.smallest, *drawn) if a != self.largest)]
        teacher, losses = None, []
        for arch in archs:
            with autocast:
                output = self.task.run(self.space.bind(arch), batch)
            loss = self.task.loss(output, batch, teacher, self.config.distill) / len(archs)
            loss.backward()
            losses.append(loss.detach())
            teacher = output if teacher is None else teacher
        return torch.stack(losses).sum()


def _option(text: str) -> Option:
    try:
        return float(text)
    except ValueError:
        return text
