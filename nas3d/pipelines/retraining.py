"""A Gumbel or random run: each fold's search and winner, and then the bundle."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from nas3d.artifacts.bundle import Manifest
from nas3d.artifacts.files import read_json, write_json
from nas3d.artifacts.run import BUNDLE, COSTS, Record
from nas3d.backends.registry import CPU, local_target
from nas3d.errors import Nas3dError
from nas3d.extraction.budget import Budget
from nas3d.extraction.devices import ThisMachine
from nas3d.extraction.extractor import write_subnet
from nas3d.extraction.selection import timed
from nas3d.extraction.subnets import Subnets
from nas3d.space import Arch
from nas3d.train.candidates import Phases
from nas3d.train.config import Config, fresh_space
from nas3d.train.ranks import Ranks
from nas3d.train.recipe import Recipe
from nas3d.train.task import Task

_FINISHING_SECONDS = 25  # for the bundle and the report
log = logging.getLogger("nas3d")


def search_and_retrain(
    run: Path, record: Record, config: Config, task: Task, device: torch.device, ranks: Ranks
) -> Callable[[], dict[str, object]]:
    """Train on every rank, and return what is left for the first alone, which gives the result.

    Each fold searches anew, so its test data chooses nothing. The first gives the bundle.
    """
    machine = _machine(config, task, device)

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
        winners.append((arch, phases.retrain(fresh_space(config, fold), arch)))

    def finish() -> dict[str, object]:
        bundled = _write_bundle(run, record, machine, *winners[0])
        return bundled | {**task.test([network.to(device) for _, network in winners])}

    return finish


def follow_recipe(
    run: Path, record: Record, config: Config, task: Recipe, device: torch.device, started: float
) -> dict[str, object]:
    """A task's own search, and then the bundle. `minutes` count from `started`."""
    seconds = 60 * (config.minutes or math.inf)
    seconds = max(seconds / 2, 0.98 * seconds - _FINISHING_SECONDS)
    found = task.search(config, record.plan, started + seconds)
    machine = _machine(config, task, device)
    return _write_bundle(run, record, machine, *next(task.networks(config))) | {**found}


def _machine(config: Config, task: Task, device: torch.device) -> ThisMachine:
    target = local_target(CPU if device.type == "cpu" else None)
    return ThisMachine(Subnets(task, fresh_space(config, task)), target)


def _write_bundle(
    run: Path, record: Record, machine: ThisMachine, arch: Arch, network: nn.Module
) -> dict[str, object]:
    """Returns what the run's result says of it."""

    def bundle(on: ThisMachine) -> Manifest:
        return write_subnet(run / BUNDLE, on, timed(on, arch, network), record, Budget(), True)

    try:
        manifest = bundle(machine)
    except Nas3dError as error:  # the training is done, and must not be lost to one backend
        if machine.target == local_target(CPU):
            raise
        log.warning("%s. The bundle is checked and timed on the CPU instead", error)
        manifest = bundle(ThisMachine(machine.subnets, local_target(CPU)))
    return {
        "arch": machine.subnets.space.active(arch),
        "params": manifest["params"],
        "macs": manifest["macs"],
        "latency": manifest["latency"],
        "validation": manifest["validation"],
        "validated_on": manifest.get("validated_on", "validation data"),
    }
