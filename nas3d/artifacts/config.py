"""YAML configs with `key=value` overrides, checked against dataclasses."""

from __future__ import annotations

import dataclasses
import difflib
import math
import types
import typing
from collections.abc import Iterable, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

import yaml

from nas3d.errors import Nas3dError

ConfigT = TypeVar("ConfigT")
_MAX_BYTES = 1 << 16
_MAX_ALIASES = 64
MAX_DEPTH = 16


def between(low: float, high: float, *, default: Any) -> Any:
    """A dataclass field whose numbers must lie in a range."""
    return dataclasses.field(default=default, metadata={"range": (low, high)})


def at_least(low: float, *, default: Any) -> Any:
    return between(low, math.inf, default=default)


def internal(*, default: Any) -> Any:
    """A dataclass field that is not a key of configs."""
    return dataclasses.field(default=default, metadata={"internal": True})


def file_key() -> Any:
    """A dataclass field that may name a file. Its path starts where the key was given."""
    return dataclasses.field(default=None, metadata={"file": True})


def file_keys(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if "file" in field.metadata]


def config_keys(kind: Any) -> list[dataclasses.Field]:
    return [field for field in dataclasses.fields(kind) if "internal" not in field.metadata]


def find_config(name: str | Path) -> Path:
    """A config file, or the shipped config of that name."""
    shipped = Path(str(files("nas3d.configs")))
    for path in (Path(name), shipped / f"{name}.yaml"):
        if path.is_file():
            return path
    names = ", ".join(sorted(path.stem for path in shipped.glob("*.yaml")))
    raise Nas3dError(f"{name} is neither a config file nor a shipped config ({names})")


def read_config(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_BYTES:
        raise Nas3dError(f"{path} is larger than a config may be ({_MAX_BYTES} bytes)")
    content = _parse(path.read_bytes(), str(path)) or {}
    if not isinstance(content, dict):
        raise Nas3dError(f"{path} must hold 'key: value' lines")
    return {_key(key): value for key, value in content.items()}


def parse_overrides(words: Iterable[str]) -> dict[str, Any]:
    overrides = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            raise Nas3dError(f"'{word}' is not a setting: write key=value")
        # Only lists and mappings are YAML: a path such as 2006_01 or a#b stays as typed.
        structured = text.startswith(("[", "{")) or text in ("", "null")
        overrides[_key(key)] = _parse(text, word) if structured else text
    return overrides


def _key(key: Any) -> str:
    return str(key).strip().lower().replace("-", "_")


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for their fields to read, and refuses a repeated key."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        keys = [_key(key.value) for key, _ in node.value]
        if len(set(keys)) < len(keys):
            raise yaml.YAMLError(f"'{next(k for k in keys if keys.count(k) > 1)}' is set twice")
        return mapping


def limit_nesting(text: bytes | str, aliases: int) -> None:
    """Refuse YAML that is too deep, or has more than so many `aliases`, before it is built."""
    depth, used = 0, 0
    for event in yaml.parse(text, yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        used += isinstance(event, yaml.AliasEvent)
        if depth > MAX_DEPTH or used > aliases:
            raise yaml.YAMLError(f"it has over {aliases} aliases, or over {MAX_DEPTH} levels")


def _parse(text: bytes | str, source: str) -> Any:
    try:
        limit_nesting(text, _MAX_ALIASES)
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise Nas3dError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from error


def refuse_unknown(values: Mapping[str, Any], kinds: Iterable[type], source: str) -> None:
    known = [field.name for kind in kinds for field in config_keys(kind)]
    for key in values:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            hint = f"did you mean '{close[0]}'?" if close else f"the keys are {', '.join(known)}"
            raise Nas3dError(f"{source}: unknown key '{key}'; {hint}")


def build(kind: type[ConfigT], values: Mapping[str, Any], source: str) -> ConfigT:
    """The dataclass `kind`, from those of `values` that are its fields."""
    hints = typing.get_type_hints(kind)
    given = {}
    for field in config_keys(kind):
        if field.name in values:
            try:
                limits = field.metadata.get("range", (-math.inf, math.inf))
                given[field.name] = _convert(values[field.name], hints[field.name], limits, source)
            except ValueError as error:
                raise Nas3dError(f"{source}: '{field.name}' must be {error}") from error
    return kind(**given)


def _convert(value: Any, hint: Any, limits: tuple[float, float], source: str) -> Any:
    """`value` as `hint`, or a ValueError that says what it must be."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):  # X | None, or X | Literal[WORD]
        if value is None and arguments[1] is type(None):
            return None
        if str(value).lower() in typing.get_args(arguments[1]):
            return str(value).lower()
        return _convert(value, arguments[0], limits, source)
    if dataclasses.is_dataclass(hint) and isinstance(hint, type):
        if not isinstance(value, dict):
            raise ValueError("a list of mappings, such as [{name: value}]")
        values = {_key(key): item for key, item in value.items()}
        refuse_unknown(values, [hint], source)
        return build(hint, values, source)
    if origin is dict:
        if not isinstance(value or {}, dict):
            raise ValueError("a mapping, such as {name: value}")
        entries = (value or {}).items()
        return {str(key): _convert(item, arguments[1], limits, source) for key, item in entries}
    if origin is tuple and arguments[-1] is ...:
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return tuple(_convert(item, arguments[0], limits, source) for item in items)
    if origin is tuple:
        items = value.lower().split("x") if isinstance(value, str) else value
        if not isinstance(items, list | tuple) or len(items) != len(arguments):
            raise ValueError(f"{len(arguments)} numbers, in [brackets] or joined by x")
        return tuple(_convert(item, arguments[0], limits, source) for item in items)
    if not isinstance(value, str | int | float | Path):
        raise ValueError("one value")
    if hint is bool:
        if str(value).lower() not in _Loader.bool_values:
            raise ValueError(f"true or false, not '{value}'")
        return _Loader.bool_values[str(value).lower()]
    if origin is typing.Literal:
        if str(value).lower() not in arguments:
            raise ValueError(f"one of {', '.join(arguments)}, not '{value}'")
        return str(value).lower()
    return str(value) if hint is str else _number(value, hint, *limits)


def _number(value: Any, kind: type, low: float, high: float) -> Any:
    try:
        number = float(value)
    except (ValueError, TypeError):
        number = math.nan
    if not (math.isfinite(number) and low <= number <= high and kind(number) == number):
        span = (
            f"from {low} to {high}"
            if high < math.inf
            else f"of at least {low}"
            if low > -math.inf
            else "that is finite"
        )
        raise ValueError(f"a {'whole ' * (kind is int)}number {span}, not '{value}'")
    return kind(number)
