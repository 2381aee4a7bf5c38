"""Turns a config into a device and a fixed amount of work."""

from __future__ import annotations

import time
from typing import Any

import torch

from nas3d.errors import Nas3dError
from nas3d.search_spaces import load_space
from nas3d.tasks.task import Samples, Task
from nas3d.train.config import Config
from nas3d.train.trainer import STEPS_PER_VALIDATION, Trainer

_SCORED_SUBNETS = (8, 240)  # the least and the most, unless the config says how many
_SCORING_SHARE = 0.15
_MARGIN = 0.92


def pick_device(config: Config) -> torch.device:
    if config.device == "cuda" and not torch.cuda.is_available():
        raise Nas3dError("device=cuda, but torch finds no CUDA device here")
    use_cuda = config.device != "cpu" and torch.cuda.is_available()
    return torch.device("cuda" if use_cuda else "cpu")


def make_plan(
    config: Config, task: Task, samples: Samples, device: torch.device, started: float
) -> dict[str, Any]:
    """The run's `precision`, `steps` and `scored_subnets`. `minutes` count from `started`."""
    precision = config.precision
    if precision == "auto":
        precision = "bf16" if _has_bf16(device) else "fp32"
    least, most = _SCORED_SUBNETS
    if config.minutes is None:
        assert config.steps is not None
        steps, scored = (
            config.steps,
            config.scored_subnets or min(max(config.steps // 20, least), most),
        )
    else:
        step_s, score_s = _rehearse(config, task, samples, device, precision)
        left_s = _MARGIN * 60 * config.minutes - (time.monotonic() - started)
        scored = config.scored_subnets or min(
            max(int(_SCORING_SHARE * left_s / score_s), least), most
        )
        check_s = 3 * score_s  # the smallest and the largest subnet, for the curves
        left_s -= scored * score_s + check_s
        steps = int(left_s / (step_s + check_s / STEPS_PER_VALIDATION))
        if steps < 1:
            needed = config.minutes + (step_s - left_s) / 60 / _MARGIN
            raise Nas3dError(
                f"minutes={config.minutes:g} leaves no time to train: setting up and validating "
                f"take {needed:.1f} minutes here"
            )
    return {"precision": precision, "steps": steps, "scored_subnets": scored}


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def _rehearse(
    config: Config, task: Task, samples: Samples, device: torch.device, precision: str
) -> tuple[float, float]:
    """Seconds for a training step and for scoring a subnet a little above the middle, on a throwaway supernet."""
    space = load_space(config.space, config.seed)
    trainer = Trainer(space, task, config, device, precision)
    ends = [time.monotonic()]
    for batch in trainer.batches(500):
        trainer.step(batch, 0.0)
        ends.append(time.monotonic())
        if len(ends) > 6 and ends[-1] - ends[1] > min(2 * (config.minutes or 0), 20):
            break
    half = len(ends) // 2  # the first steps also set up kernels
    middle = {name: options[len(options) * 2 // 3] for name, options in space.choices.items()}
    task.validate(task.subnet(space, middle, samples), samples)
    return (ends[-1] - ends[half]) / (len(ends) - 1 - half), time.monotonic() - ends[-1]
