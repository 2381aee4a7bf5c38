"""The strategies that train a whole supernet, and the scoring of its subnets."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nas3d.artifacts.progress import progress
from nas3d.artifacts.run import Score, read_scores, write_scores
from nas3d.errors import Nas3dError
from nas3d.space import Arch, Space
from nas3d.train.config import Config, drawn_choices, pinned_choices
from nas3d.train.replay import Replay
from nas3d.train.schedule import Moment, Phase
from nas3d.train.strategy import Strategy
from nas3d.train.task import Batch, Task

_SCORING_STREAM = 8


class Sandwich(Strategy):
    """Each batch trains the largest subnet, which then teaches the smallest and random ones.

    That is the sandwich rule with in-place distillation (Yu and Huang, ICCV 2019). A `teacher`
    from outside teaches them all instead.
    """

    teaches = True

    def __init__(
        self, space: Space, task: Task, config: Config, teacher: nn.Module | None = None
    ) -> None:
        self.config, self.pinned, self.teacher = config, pinned_choices(config, space), teacher
        super().__init__(space, task, space.largest() | self.pinned)
        self.smallest = space.smallest() | self.pinned
        self._replays: dict[str, Replay] = {}
        self._drawn = drawn_choices(config, space)
        plain = teacher is None and not config.phases
        self._recordable = plain and getattr(space.supernet, "recordable", False)

    def archs(self, rng: np.random.Generator, now: Moment) -> tuple[list[Arch], list[Arch]]:
        """Those that every step trains, and those drawn for this one."""
        drawn = [self.space.sample(rng) | self.pinned for _ in range(self.config.random_subnets)]
        ends = [self.arch] if self.smallest == self.arch else [self.arch, self.smallest]
        shared = {name: some[rng.integers(len(some))] for name, some in self._drawn.items()}
        drawn = drawn if len(ends) > 1 else []
        return [{**arch, **shared} for arch in ends], [{**arch, **shared} for arch in drawn]

    def backward(
        self, batches: Sequence[Batch], rng: np.random.Generator, cast: torch.autocast, now: Moment
    ) -> Tensor:
        (batch,), (ends, drawn) = batches, self.archs(rng, now)
        weights = list(self.space.supernet.parameters())
        learn = partial(self._learn, cast, now.phase, 1 / len(ends + drawn))
        first = all(weight.grad is None for weight in weights)
        if ends and first and weights[0].is_cuda and self._recordable:
            if (key := str(ends)) not in self._replays:
                self._replays[key] = Replay(partial(learn, ends), batch, weights)
            loss, taught = self._replays[key](batch)
        else:
            with cast:
                taught = None if self.teacher is None else self.task.apply(self.teacher, batch)
            loss, taught = learn(ends, batch, taught)
        return loss + learn(drawn, batch, taught)[0]

    def _learn(
        self,
        cast: torch.autocast,
        phase: Phase,
        share: float,
        archs: list[Arch],
        batch: Batch,
        taught: Any = None,
    ) -> tuple[Any, Any]:
        """Add `share` of each subnet's gradient. Returns their loss, and the teacher's output."""
        total: Any = 0
        for arch in archs:
            with cast:
                output = self.task.run(self.space.bind(arch), batch)
            loss = self.task.loss(output, batch, taught, self.config.distill, phase.loss_weights)
            (loss * share).backward()
            total = total + loss.detach() * share
            if taught is None and self.teaches and self.config.distill:
                taught = type(output)(*(x.detach() if isinstance(x, Tensor) else x for x in output))
        return total, taught

    def watched(self) -> dict[str, Arch]:
        return {"smallest": self.smallest, "largest": self.arch}


class Shrinking(Sandwich):
    """Progressive shrinking (Cai et al., ICLR 2020): each phase frees more of the choices."""

    teaches = False

    def __init__(
        self, space: Space, task: Task, config: Config, teacher: nn.Module | None = None
    ) -> None:
        super().__init__(space, task, config, teacher)
        self._free: list[set[str]] = []
        for phase in config.phases:
            free = set(self._free[-1] if self._free else ())
            for word in phase.unlock:
                named = {name for name in space.choices if word in (name, *name.split("."))}
                if not named:
                    raise Nas3dError(f"unlock: no choice of {space.name} has '{word}' in its name")
                free |= named
            self._free.append(free)
        if not self._free or set(space.choices) - self._free[-1] - set(self.pinned):
            raise Nas3dError("strategy=shrinking needs phases that unlock every choice in the end")

    def archs(self, rng: np.random.Generator, now: Moment) -> tuple[list[Arch], list[Arch]]:
        free = self._free[now.number] - set(self.pinned)
        drawn = [self._draw(rng, now.phase.ends_share) for _ in range(now.phase.subnets)]
        return [], [{**self.arch, **{name: arch[name] for name in free}} for arch in drawn]

    def _draw(self, rng: np.random.Generator, ends_share: float) -> Arch:
        """Uniform draws hardly ever come near the smallest subnet, or the largest."""
        if ends_share and rng.random() < ends_share:
            return self.smallest if rng.random() < 0.5 else self.arch
        return self.space.sample(rng)

    def begin(self, phase: Phase) -> None:
        for module in self.space.supernet.modules() if phase.sort_channels else ():
            if callable(sort := getattr(module, "sort_channels", None)):
                sort()


ELASTIC: dict[str, type[Sandwich]] = {"elastic": Sandwich, "shrinking": Shrinking}


def score_subnets(run: Path, count: int, space: Space, task: Task) -> list[Score]:
    """Validate the smallest, the largest, and subnets of every size between."""
    scores = read_scores(run)
    known = {str(score["arch"]): score["figures"] for score in scores}
    with progress("scoring subnets", count, len(scores)) as bar:
        for index in range(len(scores), count):
            rng = np.random.default_rng([task.seed, _SCORING_STREAM, index])
            arch = space.sample(rng, index if index < 2 else rng.random() if index % 2 else None)
            if str(arch) not in known:
                known[str(arch)] = task.validate(task.subnet(space, arch))
            scores.append({"arch": arch, "figures": known[str(arch)]})
            write_scores(run, scores)
            bar.update()
    return scores
