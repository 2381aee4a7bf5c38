"""`nas3d.search`: starts or resumes a run, and takes it through its strategy's phases."""

from __future__ import annotations

import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from nas3d.artifacts.files import new_results, read_json, write_json
from nas3d.artifacts.run import BUNDLE, COSTS, FILES, RECORD, RESULT, WEIGHTS, Record, locked
from nas3d.errors import Nas3dError
from nas3d.export.tensors import save_tensors
from nas3d.extraction.budget import Budget
from nas3d.extraction.devices import ThisMachine
from nas3d.extraction.extractor import write_subnet
from nas3d.extraction.selection import timed
from nas3d.extraction.subnets import Subnets
from nas3d.runtime.backends import CPU, local_target
from nas3d.search_spaces import check_space
from nas3d.tasks.task import Task
from nas3d.train.candidates import Phases
from nas3d.train.config import (
    Config,
    as_stored,
    fresh_space,
    load_config,
    parse_config,
    pinned_choices,
)
from nas3d.train.elastic import Sandwich, score_subnets
from nas3d.train.plan import make_plan, pick_device
from nas3d.train.trainer import Trainer

log = logging.getLogger("nas3d")


def search(config: str | Path, /, out: str | Path, **overrides: Any) -> dict[str, Any]:
    """Train the run `out`, or resume it, and return its figures.

    `config` is a YAML file or a shipped name, and `overrides` replace its keys.
    """
    started, run = time.monotonic(), Path(out)
    settings, task = load_config(config, overrides)
    device = pick_device(settings)
    with _threads(settings.threads), torch.random.fork_rng(devices=[]):
        if not (run / RECORD).exists():
            _begin(run, *load_config(config, overrides), device, started)
        task.folder = run
        record = _matching_record(run, settings, task)
        steps, precision = record.plan["steps"], record.plan["precision"]
        with locked(run):
            log.info("%s: %d steps on %s in %s", record.space["name"], steps, device, precision)
            if not (run / RESULT).exists():
                phases = _elastic if settings.strategy == "elastic" else _search_and_retrain
                write_json(run / RESULT, phases(run, record, settings, task, device), sealed=True)
    return {"run": str(run), "steps": steps} | read_json(run / RESULT, {}, sealed=True)


def _begin(run: Path, config: Config, task: Task, device: torch.device, started: float) -> None:
    with new_results(run, FILES, overwrite=None) as draft:
        task.prepare(draft, config.minutes, device)
        task.folder = draft
        space, salt = fresh_space(config, task), secrets.token_hex(8)
        pinned_choices(config, space)
        seen = {"salt": salt} | task.seen(salt)
        plan = make_plan(config, task, device, started)
        Record(as_stored(config, task), space.identity, plan, seen).save(draft)


def _matching_record(run: Path, config: Config, task: Task) -> Record:
    record = Record.load(run)
    stored = as_stored(*parse_config(record.config, str(run / RECORD)))
    changes = [
        f"{key}={stored.get(key)}, not {value}"
        for key, value in as_stored(config, task).items()
        if key != "space" and stored.get(key) != value
    ]
    if not changes and not task.seen(record.seen["salt"]).items() <= record.seen.items():
        changes.append("other data")
    if changes:
        raise Nas3dError(
            f"{run} was started with {'; '.join(changes)}: repeat its command, or name a new folder"
        )
    check_space(fresh_space(config, task), record.space, run)
    return record


def _elastic(
    run: Path, record: Record, config: Config, task: Task, device: torch.device
) -> dict[str, Any]:
    space, plan = fresh_space(config, task), record.plan
    trainer = Trainer(Sandwich(space, task, config), config, device, plan["precision"])
    trainer.train(run, plan["steps"], "training")
    save_tensors(run / WEIGHTS, space.supernet.state_dict())
    smallest, largest, *_ = score_subnets(run, plan["scored_subnets"], space, task)
    return {
        "skipped_steps": trainer.skipped,
        "smallest": smallest["figures"],
        "largest": largest["figures"],
    }


def _search_and_retrain(
    run: Path, record: Record, config: Config, task: Task, device: torch.device
) -> dict[str, Any]:
    """Each fold searches anew, so its test data chooses nothing. The first gives the bundle."""
    space = fresh_space(config, task)
    target = local_target(CPU if device.type == "cpu" else None)
    machine = ThisMachine(Subnets(task, space, task.shape()), target)
    if not (run / COSTS).exists():  # kept, as a measured cost would differ after resuming
        table = {} if config.cost == "none" else machine.log_costs(config.cost)
        write_json(run / COSTS, {"log_costs": table}, sealed=True)
    log_costs = read_json(run / COSTS, {"log_costs": dict}, sealed=True)["log_costs"]
    winners = []
    for number, fold in enumerate(task.folds()):
        phases = Phases(
            run / f"fold-{number}" if number else run, config, fold, device, record.plan
        )
        arch = phases.choose(log_costs)
        winners.append((arch, phases.retrain(space, arch)))
    manifest = write_subnet(
        run / BUNDLE, machine, timed(machine, *winners[0]), record, Budget(), True
    )
    return {
        "arch": space.active(winners[0][0]),
        **{key: manifest[key] for key in ("params", "macs", "latency", "validation")},
        **task.test([network.to(device) for _, network in winners]),
    }


@contextmanager
def _threads(count: int | None) -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(count or previous)
    try:
        yield
    finally:
        torch.set_num_threads(previous)
