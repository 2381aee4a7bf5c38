"""The phases of a Gumbel run: search, train the best candidates briefly, retrain the winner.

Each phase has a folder, resumes there, and leaves only its result.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nas3d.artifacts.files import read_json, write_json
from nas3d.artifacts.run import CHECKPOINT, NETWORK, RESULT, RETRAINED, SEARCH, Plan, Score
from nas3d.artifacts.tensors import load_tensors, save_tensors
from nas3d.space import Arch, Space
from nas3d.train.config import Config, fresh_space, load_pretrained, pinned_choices
from nas3d.train.gumbel import Gumbel, Table, likely_archs
from nas3d.train.ranks import Ranks
from nas3d.train.strategy import Strategy
from nas3d.train.task import Task
from nas3d.train.trainer import Trainer

# As shares of the winner's steps.
SEARCH_STEPS = 0.35
CANDIDATE_STEPS = 0.15


def candidate_count(config: Config) -> int:
    """A random run spends the time of the search on as many candidates again."""
    return config.candidates * (2 if config.strategy == "random" else 1)


@dataclass(frozen=True)
class Phases:
    folder: Path
    config: Config
    task: Task
    device: torch.device
    plan: Plan
    ranks: Ranks = Ranks()
    strategy: Callable[[Space, Any, Arch], Strategy] = Strategy
    """That trains one architecture."""

    def choose(self, log_costs: Table) -> Arch:
        """The candidate that validates best after brief training."""
        space, config = fresh_space(self.config, self.task), self.config
        searched = config.strategy == "gumbel" and bool(space.choices)
        probabilities = self.search(space, log_costs) if searched else self.probabilities(space)
        archs = likely_archs(space, probabilities, candidate_count(config), config.seed, searched)
        if len(archs) == 1:
            return archs[0]
        scores = [
            self.task.error(self.train(f"candidate-{number}", arch, CANDIDATE_STEPS)["figures"])
            for number, arch in enumerate(archs, start=1)
        ]
        return archs[scores.index(min(scores))]

    def probabilities(self, space: Space) -> Table:
        """Each option's probability: as searched, or else even."""
        if (result := self.folder / SEARCH / RESULT).exists():
            return read_json(result, {"chances": dict}, sealed=True)["chances"]
        pinned = pinned_choices(self.config, space)
        return {
            name: [
                float(o == pinned[name]) if name in pinned else 1 / len(options) for o in options
            ]
            for name, options in space.choices.items()
        }

    def search(self, space: Space, log_costs: Table) -> Table:
        folder = self.folder / SEARCH
        if not self.ranks.once((folder / RESULT).exists):
            strategy = Gumbel(space, self.task, self.config, log_costs)
            self._run(strategy, folder, SEARCH_STEPS)
            self.ranks.once(lambda: self._finish(folder, {"chances": strategy.probabilities()}))
        return self.probabilities(space)

    def retrain(self, space: Space, arch: Arch) -> nn.Module:
        """`arch` trained from scratch for the run's full steps, unless it already was."""
        name = RETRAINED + hashlib.sha256(str(space.active(arch)).encode()).hexdigest()[:8]
        self.train(name, arch, 1, keep=True)
        return space.restore(arch, load_tensors(self.folder / name / NETWORK))

    def retrained(self) -> list[Arch]:
        """Best first."""
        results = [self.score(path.parent) for path in self.folder.glob(f"{RETRAINED}*/{RESULT}")]
        results.sort(key=lambda result: self.task.error(result["figures"]))
        return [result["arch"] for result in results]

    def train(self, name: str, arch: Arch, share: float, keep: bool = False) -> Score:
        """`arch`, for a `share` of the steps, in the folder `name`. `keep` saves its weights."""
        folder = self.folder / name
        if self.ranks.once((folder / RESULT).exists):
            return self.score(folder)
        space = fresh_space(self.config, self.task)
        trainer = self._run(self.strategy(space, self.task, arch), folder, share)

        def finish() -> None:
            metrics = trainer.metrics.get("network")
            if keep or not metrics:
                network = self.task.subnet(space, arch)
                metrics = metrics or self.task.validate(network)
            if keep:
                save_tensors(folder / NETWORK, network.state_dict())
            self._finish(folder, {"arch": arch, "figures": metrics})

        self.ranks.once(finish)
        return self.score(folder)

    def _run(self, strategy: Strategy, folder: Path, share: float) -> Trainer:
        folder.mkdir(parents=True, exist_ok=True)
        load_pretrained(strategy.space)
        trainer = Trainer(strategy, self.config, self.device, self.plan, self.ranks)
        trainer.train(folder, math.ceil(share * self.plan["steps"]), folder.name)
        return trainer

    @staticmethod
    def _finish(folder: Path, result: Mapping[str, object]) -> None:
        write_json(folder / RESULT, result, sealed=True)
        (folder / CHECKPOINT).unlink()

    @staticmethod
    def score(folder: Path) -> Score:
        stored = read_json(folder / RESULT, {"arch": dict, "figures": dict}, sealed=True)
        return Score(arch=stored["arch"], figures=stored["figures"])
