"""Corrects what a search asks of the latency model, from the times that its proposals take."""

from __future__ import annotations

import math

from nas3d.backends.timing import Timing

# Shares of the budget, for the median. A program does other work between calls, which empties the
# processor's caches and adds up to a tenth; that and the tail need room.
_FIRST_AIM = 0.82
_CROWDED = 0.87
_WELL_USED = 0.7


class Aim:
    def __init__(self, budget_ms: float) -> None:
        self.budget_ms = budget_ms
        self.limit_ms = _FIRST_AIM * budget_ms
        """The predicted latency that the next proposal may have."""
        self.refused_ms = math.inf
        """The least predicted latency of a proposal that did not fit."""
        self._corrections = 0

    def fits(self, timing: Timing) -> bool:
        return max(timing.p95_ms, timing.median_ms / _CROWDED) <= self.budget_ms

    def well_used(self, timing: Timing) -> bool:
        return timing.median_ms >= _WELL_USED * self.budget_ms

    def correct(self, predicted_ms: float, timing: Timing) -> None:
        """Learn that a proposal predicted to take `predicted_ms` had this `timing`."""
        needed_ms = max(1.03 * timing.p95_ms, timing.median_ms / _FIRST_AIM)
        if timing.runs:  # one stall says little, so a long tail counts only if it recurs
            needed_ms = min(needed_ms, (1.25 + 0.3 * self._corrections) * timing.median_ms)
        self._corrections += 1
        self.limit_ms = predicted_ms * self.budget_ms / needed_ms
        if not self.fits(timing):
            self.refused_ms = min(self.refused_ms, predicted_ms)
            self.limit_ms = min(self.limit_ms, 0.95 * self.refused_ms)
        elif self.limit_ms > 0.95 * self.refused_ms:
            self.limit_ms = (predicted_ms + self.refused_ms) / 2
