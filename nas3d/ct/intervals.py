"""95% intervals that stay honest on few cases, and when all of them are right."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.special import betaincinv

Interval = tuple[float, float]
_Z = 1.959964
_GRID = np.linspace(0, 1, 10_001)


def clopper_pearson(share: float, count: int) -> Interval:
    """The exact interval of a `share` of `count` independent cases."""
    hits, misses = share * count, (1 - share) * count
    low = betaincinv(hits, misses + 1, 0.025) if hits else 0
    high = betaincinv(hits + 1, misses, 0.975) if misses else 1
    return float(low), float(high)


def auc_score_interval(auc: float, positives: int, negatives: int) -> Interval:
    """Every AUC whose own Hanley-McNeil variance makes `auc` plausible (Newcombe, 2006)."""
    pairs = (1 - _GRID) / (2 - _GRID) + _GRID / (1 + _GRID)
    variance = _GRID * (1 - _GRID) * (1 + ((positives + negatives) / 2 - 1) * pairs)
    plausible = _GRID[(auc - _GRID) ** 2 <= _Z**2 * variance / (positives * negatives)]
    return float(plausible.min(initial=auc)), float(plausible.max(initial=auc))


def of_mean(values: Sequence[float], intervals: Sequence[Interval]) -> Interval:
    """Of the mean of independent `values`, from their own intervals (Zou and Donner, 2008)."""
    below, above = np.linalg.norm(np.array(intervals) - np.array(values)[:, None], axis=0) / len(
        values
    )
    return float(np.mean(values) - below), float(np.mean(values) + above)


def percentiles(resampled: np.ndarray) -> Interval | None:
    defined = resampled[np.isfinite(resampled)]
    return tuple(np.percentile(defined, (2.5, 97.5)).tolist()) if defined.size else None
