"""An elastic run: trains the supernet, from scratch or from another run, and scores subnets."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from statistics import geometric_mean

import torch
from torch import nn

from nas3d.artifacts.files import checksum, read_json, write_json
from nas3d.artifacts.run import VERDICT, WEIGHTS, Record, read_scores, write_scores
from nas3d.artifacts.seen import Seen, lineage
from nas3d.artifacts.tensors import save_tensors
from nas3d.errors import Nas3dError
from nas3d.pipelines.results import Verdict
from nas3d.products import SHIPPED_RUN
from nas3d.space import Space
from nas3d.train.config import SHIPPED_START, Config, fresh_space, load_pretrained, pinned_choices
from nas3d.train.elastic import ELASTIC, score_subnets
from nas3d.train.finished import TrainedRun
from nas3d.train.ranks import Ranks
from nas3d.train.task import Task
from nas3d.train.trainer import Diverged, Trainer

log = logging.getLogger("nas3d")


class Ancestors:
    """The finished runs that a new one starts from, or learns from."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self.device, self._runs = device, dict[str, TrainedRun]()
        for role, name in (("start", config.start), ("teacher", config.teacher)):
            if name:
                run = TrainedRun.open(SHIPPED_RUN if name == SHIPPED_START else Path(name))
                if not {config.strategy, run.config.strategy} <= set(ELASTIC):
                    raise Nas3dError(f"{role}={name}: both runs must train a supernet")
                if run.config.task != config.task:
                    raise Nas3dError(f"{role}={name} is a run of another task")
                self._runs[role] = run
        self.start = self._runs.get("start")

    @cached_property
    def teacher(self) -> nn.Module | None:
        if (run := self._runs.get("teacher")) is None:
            return None
        largest = run.space.largest() | pinned_choices(run.config, run.space)
        return run.task.subnet(run.space, largest).to(self.device)

    def initialise(self, space: Space) -> None:
        if self.start is None:
            load_pretrained(space)
        else:
            self.started(space).load_state_dict(self.start.space.supernet.state_dict())

    def started(self, space: Space) -> nn.Module:
        """The part of `space`'s supernet that the start has too: all, unless the space grew."""
        assert self.start
        return space.as_stored(self.start.record.space, self.start.folder).supernet

    def seen(self) -> Seen:
        """What they saw can no more test their descendant than themselves."""
        return Seen(
            ancestors={role: checksum(run.folder / WEIGHTS) for role, run in self._runs.items()},
            inherited=[part for run in self._runs.values() for part in lineage(run.record.seen)],
        )


def train_supernet(
    run: Path, record: Record, config: Config, task: Task, ancestors: Ancestors, ranks: Ranks
) -> Callable[[], dict[str, object]]:
    """Train on every rank, and return what is left for the first alone, which gives the result."""
    space, plan, start = fresh_space(config, task), record.plan, ancestors.start
    ancestors.initialise(space)
    strategy = ELASTIC[config.strategy](space, task, config, ancestors.teacher)
    trainer = Trainer(strategy, config, ancestors.device, plan, ranks)
    try:
        trainer.train(run, plan["steps"], "training")
    except Diverged:
        if start is None:
            raise
        log.warning("training stopped at step %d, whose loss was not finite", trainer.done + 1)

    def finish() -> dict[str, object]:
        result: dict[str, object] = {"skipped_steps": trainer.skipped}
        scoring = task
        if start is not None:
            weights = ancestors.started(space).parameters(), start.space.supernet.parameters()
            for trained, old in zip(*weights, strict=True):
                trained.data.lerp_(old.data.to(trained.device), config.start_share)
            # Putting the start back changes the run's samples, so the verdict must outlive a kill.
            if not (run / VERDICT).exists():
                write_json(run / VERDICT, _verdict(start, space, task, config), sealed=True)
            result |= read_json(run / VERDICT, {"kept": str}, sealed=True)
            if result["kept"] == "start":
                space.supernet.load_state_dict(fresh_space(config, task).supernet.state_dict())
                ancestors.initialise(space)
                scoring = task.calibrated_as(start.task)
        save_tensors(run / WEIGHTS, space.supernet.state_dict())
        if start is not None and not plan["scored_subnets"]:
            write_scores(run, read_scores(start.folder))
            return result
        smallest, largest, *_ = score_subnets(run, plan["scored_subnets"], space, scoring)
        ends = {"smallest": smallest["figures"], "largest": largest["figures"]}
        said = {name: task.unlearnt(metrics) for name, metrics in ends.items()}
        return result | ends | {"unlearnt": [f"The {k} subnet {x}" for k, x in said.items() if x]}

    return finish


def _verdict(start: TrainedRun, space: Space, task: Task, config: Config) -> Verdict:
    """Compare three subnets before and after, and say whose weights to keep."""
    middle = {name: options[len(options) // 2] for name, options in space.choices.items()}
    archs = {"smallest": space.smallest(), "middle": middle, "largest": space.largest()}
    archs = {name: arch | pinned_choices(config, space) for name, arch in archs.items()}
    start.space.supernet.to(next(space.supernet.parameters()).device)
    before, after = (
        {
            name: task.validate(owner.subnet(source, {key: arch[key] for key in source.choices}))
            for name, arch in archs.items()
        }
        for owner, source in ((start.task, start.space), (task, space))
    )
    # Against its own labels a subnet starts near 0, and must not outweigh the others for that.
    old, new = (
        geometric_mean(task.error(metrics) + 1 for metrics in side.values()) - 1
        for side in (before, after)
    )
    if not new < old:
        log.warning(
            "training did not help: the held-out error went from %.2f to %.2f, so the starting "
            "weights are kept",
            *(old, new),
        )
    return {"before": before, "after": after, "kept": "trained" if new < old else "start"}
