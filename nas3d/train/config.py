"""The keys of a search config. `docs/configs.md` describes them."""

from __future__ import annotations

import dataclasses
import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from nas3d.artifacts.config import (
    at_least,
    between,
    build,
    file_keys,
    find_config,
    internal,
    read_config,
    refuse_unknown,
)
from nas3d.errors import Nas3dError
from nas3d.products import DEFAULT_SPACE, DEFAULT_TASK, product_named
from nas3d.search_spaces import load_space
from nas3d.space import Option, Space
from nas3d.train.schedule import Decay, Phase
from nas3d.train.task import Task

SHIPPED_START = "shipped"
SHORT = "short"  # the key of those that replace a config's own when it is given `minutes`
_LENGTHS = ("steps", "minutes", "epochs")
# These may change between the parts of a run. What the paths hold is checked by its hashes.
_LOCAL = ("data", "start", "teacher", "device", "threads", "workers", "report", "release")
log = logging.getLogger("nas3d")


class Release(NamedTuple):
    """The `identity` of a space, as the file `source` stored it."""

    identity: dict[str, str]
    source: Path


@dataclass(frozen=True, kw_only=True)
class Config:
    task: str = DEFAULT_TASK
    space: str = DEFAULT_SPACE
    space_options: dict[str, str] = field(default_factory=dict)
    strategy: Literal["elastic", "shrinking", "gumbel", "random"] = "elastic"
    data: tuple[str, ...] = ()
    seed: int = between(0, 2**32 - 1, default=0)
    steps: int | None = at_least(1, default=None)
    minutes: float | None = at_least(0.01, default=None)
    epochs: float | None = at_least(1e-3, default=None)
    start: str | None = None
    start_share: float = between(0, 1, default=0.0)
    grow: bool = False
    teacher: str | None = None

    phases: tuple[Phase, ...] = ()
    shards: int | None = between(1, 4096, default=None)
    lighten: bool = False
    optimizer: Literal["muon", "adam", "amsgrad"] = "muon"
    decay: Decay = "linear"
    learning_rate: float = at_least(0, default=1e-2)
    weight_decay: float = at_least(0, default=0.02)
    random_subnets: int = at_least(0, default=1)
    distill: float = between(0, 1, default=0.4)
    pinned: dict[str, str] = field(default_factory=dict)
    drawn: dict[str, tuple[str, ...]] = field(default_factory=dict)
    scored_subnets: int | None = at_least(2, default=None)
    sampling: Literal["hard", "soft"] = "hard"
    temperature: tuple[float, float] = at_least(1e-3, default=(2.0, 0.5))
    logit_rate: float = at_least(0, default=1e-2)
    cost: Literal["none", "macs", "params", "latency"] = "none"
    cost_weight: float = at_least(0, default=0.02)
    candidates: int = at_least(1, default=4)
    precision: Literal["auto", "bf16", "fp32"] = "auto"

    report: bool = True
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: int | None = at_least(1, default=None)
    workers: int | None = at_least(0, default=None)
    release: Release | None = internal(default=None)
    """Of the space, if not its newest: a run keeps the choices that it, or its start, trained."""


def load_config(name: str | Path, overrides: Mapping[str, Any]) -> tuple[Config, Task]:
    """A config file or shipped name. Its paths start at the file; those of `overrides` here."""
    path = find_config(name)
    values = read_config(path)
    short = _short_recipe(values.pop(SHORT, None), str(name))
    if overrides.get("minutes") is not None:
        values |= short
        applied = {key: value for key, value in short.items() if key not in overrides}
        if isinstance(own := overrides.get("space_options"), dict):
            left = {k: x for k, x in short.get("space_options", {}).items() if k not in own}
            overrides = {**overrides, "space_options": left | own}
            applied |= {"space_options": left} if left else {}
        if applied:
            said = ", ".join(_said(key, value) for key, value in applied.items())
            log.info("to learn within minutes, the config's `short` recipe sets %s", said)
    task_name = build(
        Config, {"task": {"task": DEFAULT_TASK, **values, **overrides}["task"]}, str(name)
    ).task
    files = file_keys(product_named(task_name.lower(), name).task().Options)
    values = _anchored(values, path.parent, files, str(name))
    if any(overrides.get(key) is not None for key in _LENGTHS):
        values.update(dict.fromkeys(_LENGTHS))
    values.update(_anchored(overrides, Path.cwd(), files, str(name)))
    config, task = parse_config(values, str(name))
    if sum(getattr(config, key) is not None for key in _LENGTHS) != 1:
        raise Nas3dError(f"{name}: set either 'steps' or 'minutes' or 'epochs'")
    return config, task


def _said(key: str, value: object) -> str:
    return f"its own {key}" if isinstance(value, list) else f"{key}={value}"


def _short_recipe(given: object, source: str) -> dict[str, Any]:
    if not isinstance(given := given or {}, dict):
        raise Nas3dError(f"{source}: '{SHORT}' must be a mapping, such as {{batch_size: 2}}")
    return given


def parse_config(values: Mapping[str, Any], source: str) -> tuple[Config, Task]:
    config = build(Config, values, source)
    config = dataclasses.replace(config, task=config.task.lower())
    kind = product_named(config.task, source).task().for_space(config.space)
    refuse_unknown(values, (Config, kind.Options), source)
    return config, kind(
        build(kind.Options, values, source), config.seed, tuple(map(Path, config.data))
    )


def as_stored(config: Config, task: Task) -> dict[str, Any]:
    """The keys that decide a run's result, as JSON gives them back."""
    values = dataclasses.asdict(config) | dataclasses.asdict(task.options)
    local = (*_LOCAL, *file_keys(task.Options))
    return json.loads(json.dumps({key: values[key] for key in values if key not in local}))


def fresh_space(config: Config, task: Task) -> Space:
    space = load_space(
        config.space, {**task.space_arguments(), **config.space_options}, config.seed
    )
    return space.as_stored(*config.release) if config.release else space


def load_pretrained(space: Space) -> None:
    """Give pretrained parts their weights. Only training needs them, so only it may download."""
    for module in space.supernet.modules():
        if callable(load := getattr(module, "load_pretrained", None)):
            load()


def pinned_choices(config: Config, space: Space) -> dict[str, Option]:
    return {name: _option(space, name, text, "pinned") for name, text in config.pinned.items()}


def drawn_choices(config: Config, space: Space) -> dict[str, list[Option]]:
    if config.drawn and config.strategy != "elastic":
        raise Nas3dError(f"drawn: only strategy=elastic takes it, not {config.strategy}")
    if empty := [name for name, texts in config.drawn.items() if not texts]:
        raise Nas3dError(f"drawn: list at least one option for '{empty[0]}'")
    return {
        name: [_option(space, name, text, "drawn") for text in texts]
        for name, texts in config.drawn.items()
    }


def _option(space: Space, name: str, text: str, key: str) -> Option:
    option: Option = text
    with suppress(ValueError):
        option = float(text)
    try:
        return space.check(space.largest() | {name: option})[name]
    except Nas3dError as error:
        raise Nas3dError(f"{key}: {error}") from error


def _anchored(
    values: Mapping[str, Any], folder: Path, files: Sequence[str], source: str
) -> dict[str, Any]:
    def absolute(path: str) -> str:
        return str((folder / Path(path).expanduser()).resolve())

    given = build(Config, values, source)
    anchored = dict(values)
    if "data" in values:
        anchored["data"] = [absolute(path) for path in given.data]
    for key in files:
        if isinstance(values.get(key), str | Path):
            anchored[key] = absolute(values[key])
    for key in ("start", "teacher"):
        if getattr(given, key) not in (None, SHIPPED_START):
            anchored[key] = absolute(getattr(given, key))
    if "weights" in given.space_options:
        weights = absolute(given.space_options["weights"])
        anchored["space_options"] = given.space_options | {"weights": weights}
    if "space" in values:
        anchored["space"] = absolute(given.space) if ".py:" in given.space else given.space.lower()
    return anchored
