"""A device's latency as a sum of prices, one for each kind of work."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.optimize import nnls

from nas3d.artifacts.profile import Probe
from nas3d.cost.workload import KINDS

_PRICED = tuple(kind for kind in KINDS if kind != "macs")


class LatencyModel:
    """No price is negative, so more work is never predicted to take less time."""

    def __init__(self, probes: Sequence[Probe]) -> None:
        relative = np.array([_amounts(probe["work"]) / probe["median_ms"] for probe in probes])
        units = relative.max(0) + 1e-12
        self._prices_ms = nnls(relative / units, np.ones(len(probes)), maxiter=10_000)[0] / units

    def __call__(self, work: Mapping[str, float]) -> float:
        """The median, in milliseconds."""
        return float(_amounts(work) @ self._prices_ms)


def _amounts(work: Mapping[str, float]) -> np.ndarray:
    return np.array([work[kind] for kind in _PRICED])
