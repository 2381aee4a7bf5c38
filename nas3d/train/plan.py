"""Turns a config into a device and a fixed amount of work."""

from __future__ import annotations

import time
from typing import Any

import torch

from nas3d.errors import Nas3dError
from nas3d.tasks.task import Task
from nas3d.train.candidates import BRIEF_STEPS, SEARCH_STEPS, candidate_count
from nas3d.train.config import Config, fresh_space
from nas3d.train.elastic import Sandwich
from nas3d.train.gumbel import Gumbel
from nas3d.train.strategy import Strategy
from nas3d.train.trainer import STEPS_PER_VALIDATION, Trainer

_SCORED_SUBNETS = (8, 240)  # the least and the most, unless the config says how many
_SCORING_SHARE = 0.15
_MARGIN = 0.92


def pick_device(config: Config) -> torch.device:
    if config.device == "cuda" and not torch.cuda.is_available():
        raise Nas3dError("device=cuda, but torch finds no CUDA device here")
    use_cuda = config.device != "cpu" and torch.cuda.is_available()
    return torch.device("cuda" if use_cuda else "cpu")


def make_plan(config: Config, task: Task, device: torch.device, started: float) -> dict[str, Any]:
    """The run's `precision`, `steps` and `scored_subnets`. `minutes` count from `started`."""
    precision = config.precision
    if precision == "auto":
        precision = "bf16" if _has_bf16(task, device) else "fp32"
    elastic = config.strategy == "elastic"

    def scored_subnets(affordable: float) -> int:
        least, most = _SCORED_SUBNETS
        return (config.scored_subnets or int(min(max(affordable, least), most))) if elastic else 0

    if config.minutes is None:
        assert config.steps is not None
        steps, scored = config.steps, scored_subnets(config.steps / 20)
    else:
        step_s, score_s = _rehearse(config, task, device, precision)
        left_s = _MARGIN * 60 * config.minutes - (time.monotonic() - started)
        scored = scored_subnets(_SCORING_SHARE * left_s / score_s)
        folds = 1 if elastic else len(task.folds())
        validations = scored + 3 if elastic else 2 * folds * (candidate_count(config) + 2)
        left_s -= validations * score_s
        steps = int(
            min(left_s / folds / (step_s + 3 * score_s / STEPS_PER_VALIDATION), task.most_steps())
        )
        if steps < 1:
            needed = config.minutes + (folds * step_s - left_s) / 60 / _MARGIN
            raise Nas3dError(
                f"minutes={config.minutes:g} leaves no time to train: setting up and validating "
                f"take {needed:.1f} minutes here"
            )
    return {"precision": precision, "steps": steps, "scored_subnets": scored}


def _has_bf16(task: Task, device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return task.bf16_on_cpu and torch.cpu._is_avx512_bf16_supported()


def _rehearse(
    config: Config, task: Task, device: torch.device, precision: str
) -> tuple[float, float]:
    """Seconds for one planned step, over all phases, and for validating one subnet.

    A throwaway supernet serves, and a subnet above its middle stands for those yet to be chosen.
    """
    space = fresh_space(config, task)
    typical = {name: options[len(options) * 2 // 3] for name, options in space.choices.items()}
    phases: list[tuple[Strategy, float]] = [(Sandwich(space, task, config), 1)]
    if config.strategy != "elastic":
        brief = BRIEF_STEPS * candidate_count(config) if space.choices else 0
        phases = [(Strategy(space, task, typical), 1 + brief)]
        if config.strategy == "gumbel" and space.choices:
            phases.append((Gumbel(space, task, config, {}), SEARCH_STEPS))
    seconds = min(1.5 * (config.minutes or 0), 20) / len(phases)
    step_s = sum(
        share * _time_steps(Trainer(strategy, config, device, precision), seconds)
        for strategy, share in phases
    )
    start = time.monotonic()
    task.validate(task.subnet(space, typical))
    return step_s, time.monotonic() - start


def _time_steps(trainer: Trainer, seconds: float) -> float:
    ends = [time.monotonic()]
    for batches in trainer.batches(500):
        trainer.step(batches, rate=0.0, done=1.0)
        ends.append(time.monotonic())
        if len(ends) > 3 and ends[-1] - ends[1] > seconds:
            break
    settled = ends[max(1, len(ends) // 4) :]  # the first steps also set up kernels
    return (settled[-1] - settled[0]) / (len(settled) - 1)
