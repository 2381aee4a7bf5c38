"""`nas3d.search`: starts or resumes a run, and takes it through its strategy's phases."""

from __future__ import annotations

import logging
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch

from nas3d.artifacts.files import locked, new_results, read_json, write_json
from nas3d.artifacts.run import FILES, RECORD, REPORT, RESULT, Record
from nas3d.artifacts.seen import same_data
from nas3d.errors import Nas3dError, needing_extra
from nas3d.pipelines.plan import count_steps, size_step
from nas3d.pipelines.results import SearchResult
from nas3d.pipelines.retraining import follow_recipe, search_and_retrain
from nas3d.pipelines.supernet import Ancestors, train_supernet
from nas3d.search_spaces import SHIPPED
from nas3d.train.config import (
    Config,
    Release,
    as_stored,
    drawn_choices,
    fresh_space,
    load_config,
    parse_config,
    pinned_choices,
)
from nas3d.train.device import pick_device, torch_threads
from nas3d.train.elastic import ELASTIC
from nas3d.train.ranks import joined
from nas3d.train.recipe import Recipe
from nas3d.train.task import Task

log = logging.getLogger("nas3d")


def search(config: str | Path, /, out: str | Path, **overrides: Any) -> SearchResult:
    """Train the run `out`, or resume it, and return its metrics.

    `config` is a YAML file or a shipped name, and `overrides` replace its keys.
    """
    started = time.monotonic()
    return run_search(*load_config(config, overrides), Path(out), started)


def run_search(settings: Config, task: Task, run: Path, started: float) -> SearchResult:
    """`minutes` count from `started`."""
    device = pick_device(settings)
    with (
        torch_threads(settings.threads),
        torch.random.fork_rng(devices=[]),
        joined(device) as ranks,
        ExitStack() as held,
    ):
        ancestors = Ancestors(settings, device)
        if ancestors.start and not settings.grow:
            settings = replace(settings, release=ancestors.start.config.release)

        def open_run() -> Record:
            if (run / RECORD).exists():
                record = _matching_record(run, settings, task, ancestors)
            else:
                record = _begin(run, settings, task, ancestors, ranks.count, started)
            held.enter_context(locked(run))
            return record

        record = ranks.once(open_run)
        settings = replace(settings, release=Release(record.space, run))
        task = replace(task.with_options(record.plan["options"]), folder=run)
        steps, precision = record.plan["steps"], record.plan["precision"]
        length = f"{steps} steps" if steps else f"{settings.minutes:g} minutes"
        log.info("%s: %s on %s in %s", record.space["name"], length, device, precision)
        if ranks.count > record.plan["shards"]:
            log.warning("a step has %d shards, so further ranks are idle", record.plan["shards"])
        if not ranks.once((run / RESULT).exists):
            finish: Callable[[], Mapping[str, object]]
            if isinstance(task, Recipe):
                finish = partial(follow_recipe, run, record, settings, task, device, started)
            elif settings.strategy in ELASTIC:
                finish = train_supernet(run, record, settings, task, ancestors, ranks)
            else:
                finish = search_and_retrain(run, record, settings, task, device, ranks)
            ranks.once(lambda: write_json(run / RESULT, finish(), sealed=True))
        result = ranks.once(partial(read_json, run / RESULT, {}, sealed=True))
        if ranks.leads and settings.report and not (run / REPORT).exists():
            with needing_extra("the report"):
                from nas3d.reports.page import report

            report(run, run / REPORT, space=settings.space)
    kind = "network" if settings.strategy not in ELASTIC else "supernet"
    kind = "continued" if settings.start else kind
    return cast(SearchResult, {"kind": kind, "run": str(run), "steps": steps} | result)


def _begin(
    run: Path, config: Config, task: Task, ancestors: Ancestors, ranks: int, started: float
) -> Record:
    stored, device = as_stored(config, task), ancestors.device
    if isinstance(task, Recipe) and config.strategy in ELASTIC:
        raise Nas3dError(f"the space {config.space} needs strategy=gumbel or strategy=random")
    with new_results(run, FILES, overwrite=None) as draft:
        plan = size_step(config, task, device, ranks)
        task = task.with_options(plan["options"])
        task.prepare(draft, config.minutes, device)
        task = replace(task, folder=draft)
        space, salt = fresh_space(config, task), secrets.token_hex(8)
        pinned_choices(config, space)
        drawn_choices(config, space)
        if config.strategy in ELASTIC:
            ELASTIC[config.strategy](space, task, config)
        ancestors.initialise(space)
        seen = task.seen(salt) | ancestors.seen()
        plan = count_steps(config, task, device, plan, ranks, started, ancestors.teacher)
        record = Record(stored, space.identity, plan, seen)
        record.save(draft)
    return record


def _matching_record(run: Path, config: Config, task: Task, ancestors: Ancestors) -> Record:
    record, task = Record.load(run), replace(task, folder=run)
    stored = as_stored(*parse_config(record.config, str(run / RECORD)))
    changes = [
        f"{key}={stored.get(key)}, not {value}"
        for key, value in as_stored(config, task).items()
        if key != "space" and stored.get(key) != value
    ]
    if stored["space"] in SHIPPED and stored["space"] != config.space:
        changes.append(f"space={stored['space']}, not {config.space}")
    if not changes and not same_data(record.seen, task.seen(record.seen["salt"])):
        changes.append("other data")
    if ancestors.seen()["ancestors"] != record.seen.get("ancestors", {}):
        changes.append("another start or teacher")
    if changes:
        raise Nas3dError(
            f"{run} was started with {'; '.join(changes)}: repeat its command, or name a new folder"
        )
    fresh_space(config, task).as_stored(record.space, run)
    return record
