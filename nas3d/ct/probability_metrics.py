"""Metrics of one class's probabilities against the rest, each with its 95% interval."""

from __future__ import annotations

import numpy as np
from scipy.optimize import brentq, minimize, minimize_scalar
from scipy.special import log_expit, logit

from nas3d.ct.intervals import Interval, clopper_pearson

Estimate = tuple[float, Interval]
UNDEFINED: Estimate = np.nan, (np.nan, np.nan)
_DRAWS = 2000
_HALF_CHI_SQUARE = 1.920729  # 95%, one degree of freedom
_STEEPEST = 100.0


def pr_auc(truth: np.ndarray, scores: np.ndarray, positive_patients: int) -> Estimate:
    """Average precision, with the binomial interval of Boyd et al. (2013), made exact."""
    if truth.all() or not truth.any():
        return UNDEFINED
    called, hits = (
        len(own) - np.sort(own).searchsorted(scores[truth]) for own in (scores, scores[truth])
    )
    value = float(np.mean(hits / called))
    return value, clopper_pearson(value, positive_patients)


def bounded_mean(values: np.ndarray, patients: np.ndarray) -> Estimate:
    """Of values from 0 to 1. The interval (Gaffke, 2005) allows for a case worse than any seen."""
    rng, counts = np.random.default_rng(0), np.bincount(patients)
    sums, lows, highs = np.bincount(patients, values), [], []
    for _ in range(_DRAWS // 100):
        weights, unseen = rng.exponential(size=(100, len(counts))), rng.exponential(size=100)
        unseen *= counts.mean()
        lows.append(weights @ sums / (weights @ counts + unseen))
        highs.append((weights @ sums + unseen) / (weights @ counts + unseen))
    return float(values.mean()), (
        float(np.percentile(lows, 2.5)),
        float(np.percentile(highs, 97.5)),
    )


def calibration_slope(truth: np.ndarray, probabilities: np.ndarray) -> Estimate:
    """Of a logistic regression on the log odds, with its profile-likelihood interval.

    Below 1, the probabilities are too extreme. There is none if the classes do not overlap.
    """
    odds, signs = logit(probabilities.clip(1e-9, 1 - 1e-9)), np.where(truth, 1, -1)
    if truth.all() or not truth.any():
        return UNDEFINED
    if odds[truth].min() >= odds[~truth].max() or odds[truth].max() <= odds[~truth].min():
        return UNDEFINED
    spread = odds.std()
    odds = (odds - odds.mean()) / spread

    def loss(slope: float, intercept: float) -> float:
        return float(-log_expit(signs * (slope * odds + intercept)).sum())

    # With few cases the likelihood ratio runs larger than chi-square, as in Bartlett's correction.
    limit = _HALF_CHI_SQUARE * (1 + 2 / min(truth.sum(), (~truth).sum()))
    best = minimize(lambda x: loss(*x), [0.0, 0.0])

    def excess(slope: float) -> float:
        return minimize_scalar(lambda shift: loss(slope, shift)).fun - best.fun - limit

    slope = float(best.x[0])
    low, high = (
        (brentq(excess, slope, far, xtol=1e-5) if excess(far) > 0 else far) / spread
        for far in (slope - _STEEPEST * spread, slope + _STEEPEST * spread)
    )
    return slope / spread, (low, high)
