"""Elastic training: the sandwich rule with in-place distillation (Yu and Huang, ICCV 2019)."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nas3d.artifacts.progress import progress
from nas3d.artifacts.run import read_scores, write_scores
from nas3d.space import Arch, Space
from nas3d.tasks.task import Batch, Task
from nas3d.train.config import Config, pinned_choices
from nas3d.train.strategy import Strategy

_SCORING_STREAM = 8


class Sandwich(Strategy):
    """Each batch trains the largest subnet, which then teaches the smallest and random ones."""

    def __init__(self, space: Space, task: Task, config: Config) -> None:
        self.config, self.pinned = config, pinned_choices(config, space)
        super().__init__(space, task, space.largest() | self.pinned)
        self.smallest = space.smallest() | self.pinned

    def backward(
        self, batches: Sequence[Batch], rng: np.random.Generator, cast: torch.autocast, done: float
    ) -> Tensor:
        drawn = [self.space.sample(rng) | self.pinned for _ in range(self.config.random_subnets)]
        archs = [self.arch, *(arch for arch in (self.smallest, *drawn) if arch != self.arch)]
        teacher, losses = None, []
        for arch in archs:
            with cast:
                output = self.task.run(self.space.bind(arch), batches[0])
            loss = self.task.loss(output, batches[0], teacher, self.config.distill) / len(archs)
            loss.backward()
            losses.append(loss.detach())
            teacher = output if teacher is None else teacher
        return torch.stack(losses).sum()

    def watched(self) -> dict[str, Arch]:
        return {"smallest": self.smallest, "largest": self.arch}


def score_subnets(run: Path, count: int, space: Space, task: Task) -> list[dict[str, Any]]:
    """Validate the smallest, the largest, and subnets of every size between."""
    scores = read_scores(run)
    with progress("scoring subnets", count, len(scores)) as bar:
        for index in range(len(scores), count):
            rng = np.random.default_rng([task.seed, _SCORING_STREAM, index])
            arch = space.sample(rng, index if index < 2 else rng.random() if index % 2 else None)
            scores.append({"arch": arch, "figures": task.validate(task.subnet(space, arch))})
            write_scores(run, scores)
            bar.update()
    return scores
