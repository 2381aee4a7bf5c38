"""Numbers that an architecture decides: choices, arithmetic on them, and concatenated widths."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from nas3d.errors import Nas3dError

Option = int | float | str
Arch = Mapping[str, Option]


class Value:
    """Something that is known once an architecture is. `+`, `-`, `*` and `//` derive new ones."""

    def resolve(self, arch: Arch) -> Any:
        raise NotImplementedError

    def __add__(self, other: Width) -> Derived:
        return Derived(operator.add, self, other)

    def __sub__(self, other: Width) -> Derived:
        return Derived(operator.sub, self, other)

    def __rsub__(self, other: Width) -> Derived:
        return Derived(operator.sub, other, self)

    def __mul__(self, other: Width | float) -> Derived:
        return Derived(operator.mul, self, other)

    def __floordiv__(self, other: Width) -> Derived:
        return Derived(operator.floordiv, self, other)

    __radd__ = __add__
    __rmul__ = __mul__


Width = int | Value


class Choice(Value):
    """A named decision. Numbers are sorted; list names from the cheapest to the dearest."""

    def __init__(self, name: str, options: Iterable[Option]) -> None:
        given = list(options)
        if not given or len(set(given)) < len(given):
            raise Nas3dError(f"choice '{name}' needs distinct options, and has {given}")
        self.name = name
        self.options = tuple(given if any(isinstance(o, str) for o in given) else sorted(given))

    def resolve(self, arch: Arch) -> Option:
        return arch[self.name]

    def __repr__(self) -> str:
        return f"Choice({self.name!r}, {self.options})"


class Derived(Value):
    """`function(*arguments)`, where any argument may be a value."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function = function
        self.arguments = arguments

    def resolve(self, arch: Arch) -> Any:
        return self.function(*resolve(self.arguments, arch))


class Cat(Derived):
    """The width of concatenated tensors. Layers slice their weights for each part separately."""

    def __init__(self, *parts: Width) -> None:
        super().__init__(lambda *widths: sum(widths), *parts)


def resolve(item: Any, arch: Arch) -> Any:
    """`item` with its values, also those in tuples and lists, replaced by what `arch` decides."""
    if isinstance(item, Value):
        return item.resolve(arch)
    if type(item) in (tuple, list):
        return type(item)(resolve(part, arch) for part in item)
    return item


def choices_in(item: Any) -> Iterator[Choice]:
    if isinstance(item, Choice):
        yield item
    elif isinstance(item, Derived):
        yield from choices_in(item.arguments)
    elif type(item) in (tuple, list):
        for part in item:
            yield from choices_in(part)


def outcomes(item: Any) -> set[Any]:
    """Everything that `item` can resolve to."""
    options = {choice.name: choice.options for choice in choices_in(item)}
    return {
        resolve(item, dict(zip(options, picked, strict=True)))
        for picked in itertools.product(*options.values())
    }


def segments(width: Width) -> list[Width]:
    """The parts of a concatenated width, in order; a plain width is its own only part."""
    if isinstance(width, Cat):
        return [segment for part in width.arguments for segment in segments(part)]
    return [width]
