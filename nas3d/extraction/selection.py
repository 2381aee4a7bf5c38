"""Meets a budget: models propose a subnet, and a measurement of its graph decides."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from nas3d.errors import Nas3dError
from nas3d.extraction.budget import Budget
from nas3d.extraction.evolution import evolve
from nas3d.extraction.subnets import Exported, Subnets
from nas3d.space import Arch

# Shares of the budget, for the median. A program does other work between calls, which empties the
# processor's caches and adds up to a tenth; that and the tail need room.
_AIM = 0.82
_CROWDED = 0.87
_WELL_USED = 0.7
_ATTEMPTS = 5
log = logging.getLogger("nas3d")


def require_fit(subnets: Subnets, exported: Exported, budget: Budget, name: str) -> None:
    if reason := excess(subnets, exported, budget, name):
        raise Nas3dError(reason)


def excess(subnets: Subnets, exported: Exported, budget: Budget, name: str) -> str | None:
    """Why the subnet is over the budget, if it is."""
    cost, timing = subnets.cost(exported.arch), exported.timing
    if timing.p95_ms > budget.latency_ms:
        size, target = "x".join(map(str, timing.size)), timing.target
        smaller = "--size or --max-disparity" if len(timing.size) == 2 else "the search's volume"
        return (
            f"{budget.latency_ms:g} ms cannot be met: {name} takes {timing.p95_ms:.1f} ms (95th "
            f"percentile at {size}, {target.backend}, threads: {target.threads}). Raise the budget "
            f"or --threads, or lower {smaller}"
        )
    for kind, limit in (("macs", budget.macs), ("params", budget.params)):
        if cost[kind] > limit:
            return f"{limit:,.0f} {kind} cannot be met: {name} has {cost[kind]:,.0f}"
    return None


def select(subnets: Subnets, error: Callable[[Arch], float], budget: Budget, seed: int) -> Exported:
    """The subnet of least predicted `error` whose measured 95th percentile fits."""
    space = subnets.space
    best = subnets.export(space.smallest())
    require_fit(subnets, best, budget, "the smallest subnet")
    latency = subnets.latency_model() if math.isfinite(budget.latency_ms) else lambda work: 1.0
    remembered = lru_cache(maxsize=None)(lambda items: error(dict(items)))

    def predicted_error(arch: Arch) -> float:
        return remembered(tuple(arch.items()))

    def fits(arch: Arch) -> bool:
        cost = subnets.cost(arch)
        return (
            cost["macs"] <= budget.macs
            and cost["params"] <= budget.params
            and latency(cost) <= limit_ms
        )

    limit_ms = _AIM * budget.latency_ms  # in the model's milliseconds, which measurements correct
    refused_ms = math.inf
    rng, population, tried = np.random.default_rng(seed), [best.arch], [best.arch]
    for attempt in range(_ATTEMPTS):
        population = evolve(space, predicted_error, fits, rng, population, 400 if attempt else 1200)
        arch = next((arch for arch in population if arch not in tried), None)
        if arch is None or predicted_error(arch) >= predicted_error(best.arch):
            break
        tried.append(arch)
        candidate = subnets.export(arch)
        if math.isinf(budget.latency_ms):
            return candidate
        predicted_ms, timing = latency(subnets.cost(arch)), candidate.timing
        passed = max(timing.p95_ms, timing.median_ms / _CROWDED) <= budget.latency_ms
        log.info(
            "predicted %.1f ms, measured %.1f ms (95th percentile %.1f ms): %s",
            *(predicted_ms, timing.median_ms, timing.p95_ms),
            "fits" if passed else f"rejected for the {budget.latency_ms:g} ms budget",
        )
        if passed:
            best = candidate
            if timing.median_ms >= _WELL_USED * budget.latency_ms:
                break
        # One stall says little about the next subnet, so a long tail counts only if it recurs.
        most_ms = (1.25 + 0.3 * attempt) * timing.median_ms
        needed_ms = np.clip(1.03 * timing.p95_ms, timing.median_ms / _AIM, most_ms)
        limit_ms = predicted_ms * budget.latency_ms / needed_ms
        if not passed:
            refused_ms = min(refused_ms, predicted_ms)
        if limit_ms > 0.95 * refused_ms:
            limit_ms = (predicted_ms + refused_ms) / 2 if passed else 0.95 * refused_ms
    if best.arch == space.smallest() and math.isfinite(refused_ms):
        log.warning("only the smallest subnet was seen to fit; if this machine was busy, try again")
    return best
