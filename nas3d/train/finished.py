"""A finished run, opened again."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from nas3d.artifacts.run import RECORD, RESULT, WEIGHTS, Record, read_scores
from nas3d.artifacts.tensors import load_tensors
from nas3d.errors import Nas3dError
from nas3d.products import SHIPPED_RUN
from nas3d.search_spaces import SHIPPED
from nas3d.space import Space
from nas3d.train.candidates import Phases
from nas3d.train.config import Config, Release, fresh_space, parse_config
from nas3d.train.device import pick_device
from nas3d.train.elastic import ELASTIC
from nas3d.train.recipe import Recipe
from nas3d.train.task import Task


@dataclass(frozen=True, repr=False)
class TrainedRun:
    folder: Path
    record: Record
    config: Config
    task: Task
    space: Space
    """Trained if the run is elastic. Other runs keep whole networks instead, in their `phases`."""

    @property
    def phases(self) -> Phases:
        return Phases(
            self.folder, self.config, self.task, pick_device(self.config), self.record.plan
        )

    @classmethod
    def open(cls, run: Path = SHIPPED_RUN, space_reference: str | None = None) -> TrainedRun:
        """`space_reference` says where a user's own space is, if not where it was in training."""
        record = Record.load(run)
        config, task = parse_config(record.config, str(run / RECORD))
        task = task.with_options(record.plan["options"])
        # The package carries no data, so the shipped run is calibrated on procedural scenes.
        task = replace(task, folder=None if run == SHIPPED_RUN else run)
        if space_reference is not None:
            config = replace(config, space=space_reference)
        elif config.space not in SHIPPED:
            # A run is data. It can name code that was here before it, but never bring its own.
            file = Path(config.space)
            if str(file.resolve()) != config.space or file.is_relative_to(run.resolve()):
                raise Nas3dError(f"{run} needs its space's code: pass --space FILE.py:ClassName")
        config = replace(config, release=Release(record.space, run))
        trained = cls(run, record, config, task, fresh_space(config, task))
        if config.strategy in ELASTIC and len(read_scores(run)) >= (
            record.plan["scored_subnets"] or 1
        ):
            trained.space.supernet.load_state_dict(load_tensors(run / WEIGHTS))
        elif not (
            (run / RESULT).exists() if isinstance(task, Recipe) else trained.phases.retrained()
        ):
            raise Nas3dError(f"{run} is not finished: run its search command again to resume it")
        return trained
