"""`nas3d.search`: train a supernet, then score subnets so that extraction can rank the rest."""

from __future__ import annotations

import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch

from nas3d.artifacts.files import case_hash, new_results
from nas3d.artifacts.run import FILES, RECORD, WEIGHTS, Record, read_scores, write_scores
from nas3d.errors import Nas3dError
from nas3d.search_spaces import load_space
from nas3d.space import Space
from nas3d.tasks.task import Samples, Task
from nas3d.train.config import Config, as_stored, load_config, parse_config
from nas3d.train.elastic import Sandwich
from nas3d.train.plan import make_plan, pick_device
from nas3d.train.progress import progress
from nas3d.train.storage import check_space, load_samples, save_samples, save_tensors
from nas3d.train.trainer import Trainer

_SCORING_STREAM = 8
log = logging.getLogger("nas3d")


def search(config: str | Path, /, out: str | Path, **overrides: Any) -> dict[str, Any]:
    """Train the run `out`, or resume it. `config` is a YAML file or a shipped name.

    Returns the steps taken and skipped, and the smallest and largest subnets' validation figures.
    """
    started, run = time.monotonic(), Path(out)
    settings, task = load_config(config, overrides)
    device = pick_device(settings)
    space = load_space(settings.space, settings.seed)
    Sandwich(space, task, settings)  # a wrong pinned choice is refused before anything is written
    with _threads(settings.threads), torch.random.fork_rng(devices=[]):
        if (run / RECORD).exists():
            record = _resumed(run, settings, task, space)
        else:
            record = _begun(run, settings, task, space, device, started)
        with _locked(run):
            steps, precision = record.plan["steps"], record.plan["precision"]
            log.info("%s: %d steps on %s in %s", space.name, steps, device, precision)
            samples = load_samples(run).to(device)
            trainer = Trainer(space, task, settings, device, precision)
            trainer.train(run, steps, samples)
            if trainer.skipped == steps:
                raise Nas3dError(f"no batch had a valid label: check {', '.join(settings.data)}")
            if not (run / WEIGHTS).exists():
                save_tensors(run / WEIGHTS, space.supernet.state_dict())
            scores = _score_subnets(run, record, space, task, samples)
    return {
        "run": str(run),
        "steps": steps,
        "skipped_steps": trainer.skipped,
        "smallest": scores[0]["figures"],
        "largest": scores[1]["figures"],
    }


def _begun(
    run: Path, config: Config, task: Task, space: Space, device: torch.device, started: float
) -> Record:
    with new_results(run, FILES, overwrite=None) as draft:
        samples = task.samples()
        seen = _seen(task, secrets.token_hex(8))
        plan = make_plan(config, task, samples.to(device), device, started)
        record = Record(as_stored(config, task), space.identity, plan, seen)
        save_samples(draft, samples)
        record.save(draft)
    return record


def _resumed(run: Path, config: Config, task: Task, space: Space) -> Record:
    record = Record.load(run)
    check_space(space, record.space, run)
    stored = as_stored(*parse_config(record.config, str(run / RECORD)))
    changes = [
        f"{key}={stored.get(key)}, not {value}"
        for key, value in as_stored(config, task).items()
        if key != "space" and stored.get(key) != value
    ]
    if _seen(task, record.seen["salt"]) != record.seen:
        changes.append("other data")
    if changes:
        raise Nas3dError(
            f"{run} was started with {'; '.join(changes)}: repeat its command, or name a new folder"
        )
    return record


def _seen(task: Task, salt: str) -> dict[str, Any]:
    return {"salt": salt, "hashes": sorted(case_hash(file, salt) for file in task.files_seen())}


def _score_subnets(
    run: Path, record: Record, space: Space, task: Task, samples: Samples
) -> list[dict[str, Any]]:
    """Validate the smallest, the largest, and subnets of every size between."""
    scores, count = read_scores(run), record.plan["scored_subnets"]
    with progress("scoring subnets", count, len(scores)) as bar:
        for index in range(len(scores), count):
            rng = np.random.default_rng([task.seed, _SCORING_STREAM, index])
            arch = space.sample(rng, index if index < 2 else rng.random() if index % 2 else None)
            figures = task.validate(task.subnet(space, arch, samples), samples)
            scores.append({"arch": arch, "figures": figures})
            write_scores(run, scores)
            bar.update()
    return scores


@contextmanager
def _locked(run: Path) -> Iterator[None]:
    try:
        with filelock.FileLock(run / ".lock", timeout=0):
            yield
    except filelock.Timeout as error:
        raise Nas3dError(f"{run} is in use by another search") from error


@contextmanager
def _threads(count: int | None) -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(count or previous)
    try:
        yield
    finally:
        torch.set_num_threads(previous)
