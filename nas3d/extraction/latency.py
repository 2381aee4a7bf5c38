"""A device's latency as a sum of prices, one for each kind of work."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.optimize import nnls

from nas3d.artifacts.profile import Probe
from nas3d.backends.timing import Timing
from nas3d.extraction.workload import KINDS

Work = Mapping[str, float]
_PRICED = tuple(kind for kind in KINDS if kind != "macs")


class LatencyModel:
    """No price is negative, so more work is never predicted to take less time."""

    def __init__(self, works: Sequence[Work], probes: Sequence[Probe]) -> None:
        medians = np.array([probe["median_ms"] for probe in probes])
        relative = np.array([_amounts(work) for work in works]) / medians[:, None]
        self._prices_ms = _fit(relative)
        left_out = [row @ _fit(np.delete(relative, i, 0)) for i, row in enumerate(relative)]
        tails = np.array([probe["p95_ms"] for probe in probes]) / medians
        # Nine probes in ten had a 95th percentile within this factor of their predicted median.
        self._caution = max(1.0, float(np.quantile(tails / np.maximum(left_out, 1e-3), 0.9)))

    def __call__(self, work: Work) -> float:
        """The median, in milliseconds."""
        return float(_amounts(work) @ self._prices_ms)

    def timing(self, work: Work) -> Timing:
        return Timing(round(self(work), 3), round(self(work) * self._caution, 3), runs=0)


def _amounts(work: Work) -> np.ndarray:
    return np.array([1, *(work[kind] for kind in _PRICED)])  # a call has a price of its own


def _fit(relative: np.ndarray) -> np.ndarray:
    units = relative.max(0) + 1e-12
    return nnls(relative / units, np.ones(len(relative)), maxiter=10_000)[0] / units
