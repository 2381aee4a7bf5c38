"""A Gumbel or random run: each fold's search and winner, and then the bundle."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from nas3d.artifacts.files import read_json, write_json
from nas3d.artifacts.run import BUNDLE, COSTS, Record
from nas3d.extraction.budget import Budget
from nas3d.extraction.devices import ThisMachine
from nas3d.extraction.extractor import write_subnet
from nas3d.extraction.selection import timed
from nas3d.extraction.subnets import Subnets
from nas3d.runtime.backends import CPU, local_target
from nas3d.tasks.task import Task
from nas3d.train.candidates import Phases
from nas3d.train.config import Config, fresh_space
from nas3d.train.ranks import Ranks


def search_and_retrain(
    run: Path, record: Record, config: Config, task: Task, device: torch.device, ranks: Ranks
) -> Callable[[], dict[str, Any]]:
    """Train on every rank, and return what is left for the first alone, which gives the result.

    Each fold searches anew, so its test data chooses nothing. The first gives the bundle.
    """
    space, target = fresh_space(config, task), local_target(CPU if device.type == "cpu" else None)
    machine = ThisMachine(Subnets(task, space, task.shape()), target)

    def costs() -> dict[str, list[float]]:
        if not (run / COSTS).exists():  # kept, as a measured cost would differ after resuming
            table = {} if config.cost == "none" else machine.log_costs(config.cost)
            write_json(run / COSTS, {"log_costs": table}, sealed=True)
        return read_json(run / COSTS, {"log_costs": dict}, sealed=True)["log_costs"]

    log_costs, winners = ranks.once(costs), []
    for number, fold in enumerate(task.folds()):
        folder = run / f"fold-{number}" if number else run
        phases = Phases(folder, config, fold, device, record.plan, ranks)
        arch = phases.choose(log_costs)
        winners.append((arch, phases.retrain(space, arch)))

    def finish() -> dict[str, Any]:
        chosen = timed(machine, *winners[0])
        manifest = write_subnet(run / BUNDLE, machine, chosen, record, Budget(), overwrite=True)
        return {
            "arch": space.active(winners[0][0]),
            **{key: manifest[key] for key in ("params", "macs", "latency", "validation")},
            **task.test([network.to(device) for _, network in winners]),
        }

    return finish
