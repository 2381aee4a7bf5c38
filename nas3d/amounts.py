"""Amounts as users type them, and even samples of lists."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

from nas3d.errors import Nas3dError

ItemT = TypeVar("ItemT")


def parse_amount(given: object, name: str, units: Mapping[str, float], example: str) -> float:
    """A positive number times the factor of its unit. `name` and `example` are for the error."""
    match = re.fullmatch(r"(\d*\.?\d+(?:e[-+]?\d+)?) ?([a-zµ]*)", str(given).strip().lower()[:64])
    if not match or match[2] not in units or not 0 < float(match[1]) < math.inf:
        raise Nas3dError(f"{name} must be a positive amount such as {example}, not '{given}'")
    return float(match[1]) * units[match[2]]


def spread(items: Sequence[ItemT], most: int) -> list[ItemT]:
    """At most `most` of `items`, evenly spaced."""
    return list(items[:: math.ceil(len(items) / most) or 1])
