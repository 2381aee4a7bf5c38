"""Turns a config into a fixed amount of work."""

from __future__ import annotations

import logging
import math
import time

import torch
from torch import nn

from nas3d.artifacts.run import Plan
from nas3d.errors import Nas3dError
from nas3d.extraction.exporter import exporter_of
from nas3d.extraction.workload import WorkCounter
from nas3d.train.candidates import CANDIDATE_STEPS, SEARCH_STEPS, candidate_count
from nas3d.train.config import Config, fresh_space
from nas3d.train.device import pick_precision
from nas3d.train.elastic import ELASTIC
from nas3d.train.gumbel import Gumbel
from nas3d.train.recipe import Recipe
from nas3d.train.strategy import Strategy
from nas3d.train.task import Task
from nas3d.train.trainer import STEPS_PER_VALIDATION, Trainer

_SCORED_SUBNETS = (8, 240)  # the least and the most, unless the config says how many
_SCORING_SHARE = 0.15
_MARGIN = 0.92
_REPORT_SECONDS = 10
_FEW_STEPS = 100
_COMPARISONS = 6  # validations that tell whether a run improved on its start
# A lightened step: its share of `minutes` or else its seconds, at these MACs a second.
_LIGHT_SHARE, _LIGHT_SECONDS = 1 / 600, 1.0
_MOVING_MACS = 15_000  # what making and moving a pixel takes, in the time of so many MACs
_TRAINED_MACS = {"cpu": 1e10, "cuda": 3e12}
log = logging.getLogger("nas3d")


def size_step(config: Config, task: Task, device: torch.device, ranks: int) -> Plan:
    """The plan of one step. `count_steps` says how many there are."""
    shards, changes = config.shards or ranks, dict[str, object]()
    if config.lighten and config.epochs is None and task.lighter():
        seconds = 60 * config.minutes * _LIGHT_SHARE if config.minutes else _LIGHT_SECONDS
        space = fresh_space(config, task)
        network, most = space.bind(space.largest()), seconds * _TRAINED_MACS[device.type]
        exporter = exporter_of(task, space)
        shape = exporter.shape()
        inputs = exporter.check_inputs(shape).values()
        work = WorkCounter().count(exporter.graph(network, shape), inputs)
        per_element = work["macs"] / math.prod(shape["size"]) + _MOVING_MACS
        while per_element * task.batch_elements() * math.ceil(shards / ranks) > most:
            if shards > ranks:
                shards = max(ranks, shards // 2)
            elif lighter := task.lighter():
                changes |= lighter
                task = task.with_options(lighter)
            else:
                break
        if changes or shards != (config.shards or ranks):
            said = ", ".join(f"{key}={value}" for key, value in changes.items())
            log.info("each step is lightened: shards=%d, %s", shards, said)
    precision = pick_precision(config, task, device)
    return Plan(precision=precision, shards=shards, options=changes, steps=0, scored_subnets=0)


def count_steps(
    config: Config,
    task: Task,
    device: torch.device,
    plan: Plan,
    ranks: int,
    started: float,
    teacher: nn.Module | None = None,
) -> Plan:
    """`plan` with its `steps` and `scored_subnets`. `minutes` count from `started`."""
    elastic = config.strategy in ELASTIC

    def scored_subnets(affordable: float) -> int:
        least, most = _SCORED_SUBNETS
        usual = 0 if config.start and not config.grow else int(min(max(affordable, least), most))
        return (config.scored_subnets or usual) if elastic else 0

    if config.minutes is None:
        steps = config.steps or math.ceil(
            (config.epochs or 0) * task.epoch_steps() / plan["shards"]
        )
        return plan | {"steps": steps, "scored_subnets": scored_subnets(steps / 20)}
    if isinstance(task, Recipe):
        return plan
    step_s, score_s = _rehearse(config, task, device, plan | {"shards": 1}, teacher)
    step_s *= math.ceil(plan["shards"] / ranks)
    left_s = _MARGIN * 60 * config.minutes - (time.monotonic() - started)
    left_s -= min(_REPORT_SECONDS + score_s, left_s / 3) * config.report
    scored = scored_subnets(_SCORING_SHARE * left_s / score_s)
    folds = 1 if elastic else len(task.folds())
    choices = fresh_space(config, task).choices
    candidates = 0 if elastic or not choices else candidate_count(config)
    distinct = min(scored, math.prod(map(len, choices.values())))
    validations = distinct + 3 if elastic else folds * (candidates + 4)
    left_s -= (validations + _COMPARISONS * bool(config.start)) * score_s
    most = task.most_steps() / plan["shards"]
    steps = int(min(left_s / folds / (step_s + 3 * score_s / STEPS_PER_VALIDATION), most))
    if steps < (least := max(1, len(config.phases))):
        needed = config.minutes + (least * folds * step_s - left_s) / 60 / _MARGIN
        raise Nas3dError(
            f"minutes={config.minutes:g} leaves no time to train: setting up and validating "
            f"take {needed:.1f} minutes here"
        )
    if steps + 1 <= min(_FEW_STEPS, most):
        log.warning(
            "minutes=%g allows only %d steps here, too few to learn much. Give more minutes, or "
            "threads=1 if other programs are using this machine",
            *(config.minutes, steps),
        )
    return plan | {"steps": steps, "scored_subnets": scored}


def _rehearse(
    config: Config,
    task: Task,
    device: torch.device,
    plan: Plan,
    teacher: nn.Module | None,
) -> tuple[float, float]:
    """Seconds for one shard of a planned step, over all phases, and for validating one subnet.

    A throwaway supernet serves, and a subnet above its middle stands for those yet to be chosen.
    """
    space = fresh_space(config, task)
    typical = {name: options[len(options) * 2 // 3] for name, options in space.choices.items()}
    if config.strategy in ELASTIC:
        strategy = ELASTIC[config.strategy](space, task, config, teacher)
        parts: list[tuple[Strategy, float]] = [(strategy, 1)]
    else:
        candidates = CANDIDATE_STEPS * candidate_count(config) if space.choices else 0
        parts = [(Strategy(space, task, typical), 1 + candidates)]
        if config.strategy == "gumbel" and space.choices:
            parts.append((Gumbel(space, task, config, {}), SEARCH_STEPS))
    seconds = min(1.5 * (config.minutes or 0), 30) / len(parts)
    step_s = sum(
        share * Trainer(strategy, config, device, plan).time_steps(seconds)
        for strategy, share in parts
    )
    start = time.monotonic()
    task.validate(task.subnet(space, typical))
    return step_s, time.monotonic() - start
