"""Wall-clock times of whole calls."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from nas3d.backends.runner import Feeds, Runner

Clock = Callable[[], float]
_WARM_UP_ROUNDS = 2
_LEAST_ROUNDS = 5
_MOST_RUNS = 200


@dataclass(frozen=True)
class Timing:
    median_ms: float
    p95_ms: float
    runs: int
    """0 for a prediction."""

    @classmethod
    def of(cls, times_ms: Sequence[float]) -> Timing:
        median, p95 = np.percentile(times_ms, (50, 95)).round(3).tolist()
        return cls(median, p95, len(times_ms))


def time_in_turn(
    calls: Mapping[str, Callable[[], object]],
    rounds: int,
    seconds: float = math.inf,
    clock: Clock = time.perf_counter,
) -> dict[str, Timing]:
    """Taking turns gives all calls the same conditions. `seconds` can cut `rounds` short."""
    spent: dict[str, list[float]] = {name: [] for name in calls}
    for number in range(-_WARM_UP_ROUNDS, rounds):
        if number == 0:
            began = clock()
        if number >= _LEAST_ROUNDS and clock() - began > seconds:
            break
        for name, call in calls.items():
            start = clock()
            call()
            if number >= 0:
                spent[name].append(1e3 * (clock() - start))
    return {name: Timing.of(times) for name, times in spent.items()}


def measure(
    runner: Runner, feeds: Feeds, seconds: float = 3.0, clock: Clock = time.perf_counter
) -> Timing:
    """A graph's time from inputs in the runner's buffers to outputs in the caller's memory."""
    runner.stage(feeds)
    call = partial(runner, runner.inputs)
    return time_in_turn({"graph": call}, _MOST_RUNS, seconds, clock)["graph"]
