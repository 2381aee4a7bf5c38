"""What a subnet may cost, read from what users type."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from nas3d.amounts import parse_amount

Amount = str | float | None
_TIME_UNITS = {"": 1, "ms": 1, "s": 1e3, "us": 1e-3, "µs": 1e-3}
_COUNT_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9}


@dataclass(frozen=True)
class Budget:
    latency_ms: float = math.inf
    macs: float = math.inf
    params: float = math.inf

    @classmethod
    def parse(cls, latency: Amount, fps: Amount, macs: Amount, params: Amount) -> Budget:
        latency_ms = _amount(latency, "latency", _TIME_UNITS, "100ms")
        if fps is not None:
            latency_ms = min(
                latency_ms, 1e3 / _amount(fps, "fps", {"": 1, "fps": 1, "hz": 1}, "30")
            )
        return cls(
            latency_ms,
            _amount(macs, "macs", _COUNT_UNITS, "2G"),
            _amount(params, "params", _COUNT_UNITS, "300k"),
        )


def _amount(given: Amount, name: str, units: Mapping[str, float], example: str) -> float:
    if given is None:
        return math.inf
    return parse_amount(given, name, units, example)
