"""Meets a budget: models propose a subnet, and the device's time for its graph decides."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch import nn

from nas3d.backends.timing import Timing
from nas3d.errors import Nas3dError
from nas3d.extraction.aim import Aim
from nas3d.extraction.budget import Budget
from nas3d.extraction.devices import Device
from nas3d.extraction.evolution import evolve
from nas3d.extraction.subnets import Exported
from nas3d.extraction.tuners import Searcher
from nas3d.space import Arch

FIRST_TRIALS = 1200
_ATTEMPTS = 5
_WORTH_TIMING = 0.99  # of the best error so far
log = logging.getLogger("nas3d")


class OverBudget(Nas3dError):
    pass


class Candidate(NamedTuple):
    exported: Exported
    timing: Timing


def timed(device: Device, arch: Arch, network: nn.Module | None = None) -> Candidate:
    exported = device.subnets.export(arch, network)
    return Candidate(exported, device.time(exported))


def require_fit(device: Device, candidate: Candidate, budget: Budget, name: str) -> None:
    if reason := excess(device, candidate, budget, name):
        raise OverBudget(reason)


def excess(device: Device, candidate: Candidate, budget: Budget, name: str) -> str | None:
    """Why the subnet is over the budget, if it is."""
    cost, timing = candidate.exported.cost, candidate.timing
    if timing.p95_ms > budget.latency_ms:
        size, target = device.subnets.shape["size"], device.target
        smaller = "--size or --max-disparity" if len(size) == 2 else "the search's volume"
        return (
            f"{budget.latency_ms:g} ms cannot be met: {name} takes {timing.p95_ms:.1f} ms "
            f"({'' if timing.runs else 'predicted '}95th percentile at {'x'.join(map(str, size))}, "
            f"{target.backend}, threads: {target.threads}). Raise the budget or --threads, or "
            f"lower {smaller}"
        )
    for kind, limit in (("macs", budget.macs), ("params", budget.params)):
        if cost[kind] > limit:
            return f"{limit:,.0f} {kind} cannot be met: {name} has {cost[kind]:,.0f}"
    return None


def select(
    device: Device,
    error: Callable[[Arch], float],
    budget: Budget,
    seed: int,
    search: Searcher = evolve,
) -> Candidate:
    """The subnet of least predicted `error` whose 95th percentile fits."""
    subnets, space = device.subnets, device.subnets.space

    def smallest() -> Candidate:
        require_fit(device, found := timed(device, space.smallest()), budget, "the smallest subnet")
        return found

    # A hopeless budget is refused before a long profiling.
    best = smallest() if math.isfinite(budget.latency_ms) and not device.is_profiled else None
    latency = device.latency if math.isfinite(budget.latency_ms) else lambda work: 1.0
    remembered = lru_cache(maxsize=None)(lambda items: error(dict(items)))

    def predicted_error(arch: Arch) -> float:
        return remembered(tuple(arch.items()))

    def fits(arch: Arch) -> bool:
        cost = subnets.cost(arch)
        return (
            cost["macs"] <= budget.macs
            and cost["params"] <= budget.params
            and latency(cost) <= aim.limit_ms
        )

    aim, rng = Aim(budget.latency_ms), np.random.default_rng(seed)
    population, tried = list[Arch](), list[Arch]([space.smallest()])
    for attempt in range(_ATTEMPTS):
        trials = FIRST_TRIALS // 3 if attempt else FIRST_TRIALS
        population = search(space, predicted_error, fits, rng, population, trials)
        arch = next((arch for arch in population if arch not in tried), None)
        to_beat = predicted_error(best.exported.arch if best else space.smallest())
        if arch is None or predicted_error(arch) >= to_beat * (_WORTH_TIMING if attempt else 1):
            break
        tried.append(arch)
        candidate = timed(device, arch)
        if math.isinf(budget.latency_ms):
            return candidate
        predicted_ms, timing = latency(subnets.cost(arch)), candidate.timing
        passed = aim.fits(timing)
        log.info(
            "predicted %.1f ms%s (95th percentile %.1f ms): %s",
            predicted_ms,
            f", measured {timing.median_ms:.1f} ms" if timing.runs else "",
            timing.p95_ms,
            "fits" if passed else f"rejected for the {budget.latency_ms:g} ms budget",
        )
        if passed:
            best = candidate
            if aim.well_used(timing):
                break
        aim.correct(predicted_ms, timing)
    best = best or smallest()
    if best.exported.arch == space.smallest() and math.isfinite(aim.refused_ms):
        log.warning("only the smallest subnet was seen to fit; if this machine was busy, try again")
    return best
