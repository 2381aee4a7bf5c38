"""Wall-clock times of whole calls."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from nas3d.runtime.runner import Feeds, Runner, Target

Clock = Callable[[], float]
_WARM_UP_ROUNDS = 2
_LEAST_ROUNDS = 10


def time_in_turn(
    calls: Mapping[str, Callable[[], object]],
    rounds: int,
    seconds: float = math.inf,
    clock: Clock = time.perf_counter,
) -> dict[str, dict[str, float]]:
    """Each call's `median_ms`, `p95_ms` and `runs`. Taking turns gives all the same conditions.

    Slow calls get fewer `rounds`, once `seconds` are spent.
    """
    spent: dict[str, list[float]] = {name: [] for name in calls}
    began = clock()
    for number in range(-_WARM_UP_ROUNDS, rounds):
        if number >= _LEAST_ROUNDS and clock() - began > seconds:
            break
        for name, call in calls.items():
            start = clock()
            call()
            if number >= 0:
                spent[name].append(1e3 * (clock() - start))
    return {
        name: {
            "median_ms": round(float(np.median(times)), 3),
            "p95_ms": round(float(np.percentile(times, 95)), 3),
            "runs": len(times),
        }
        for name, times in spent.items()
    }


@dataclass(frozen=True)
class Timing:
    median_ms: float
    p95_ms: float
    runs: int
    target: Target
    size: tuple[int, ...]


def measure(
    runner: Runner, feeds: Feeds, runs: int = 40, clock: Clock = time.perf_counter
) -> Timing:
    """A graph's time from its inputs to its finished outputs."""
    times = time_in_turn({"graph": partial(runner, feeds)}, runs, 5.0, clock)["graph"]
    size = next(iter(feeds.values())).shape[2:]
    return Timing(times["median_ms"], times["p95_ms"], int(times["runs"]), runner.target, size)
