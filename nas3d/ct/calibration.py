"""From a network's logits to probabilities at its cohort's prevalence, and to a decision."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, softmax

_CAUTION = 1.0  # the pull towards the network's own scale and the prevalence, as few cases mislead
_LEAST_SCALE = 0.1


@dataclass(frozen=True)
class Calibration:
    scale: float
    offsets: list[float]
    """The probabilities are softmax(`scale` * logits + `offsets`)."""
    thresholds: list[float]
    """The prediction is the class whose probability is the largest multiple of its threshold."""

    @classmethod
    def neutral(cls, classes: int) -> Calibration:
        """The network's own view, in which all classes are equally common."""
        return cls(1.0, [0.0] * classes, [1 / classes] * classes)

    @classmethod
    def fit(
        cls,
        logits: np.ndarray,
        labels: np.ndarray,
        prevalence: np.ndarray,
        operating_point: Mapping[str, float] | None = None,
        positive: int = 1,
    ) -> Calibration:
        """To validation cases. Classes trained equally often, so their `prevalence` is put back.

        An `operating_point` is the least sensitivity or specificity, for the `positive` class.
        """
        prior, counts = np.log(prevalence), np.bincount(labels, minlength=len(prevalence))
        if not counts.all():
            return cls(1.0, prior.tolist(), prevalence.tolist())
        weights, cases = (prevalence * len(labels) / counts)[labels], np.arange(len(labels))

        def loss(x: np.ndarray) -> float:
            likelihoods = log_softmax(x[0] * logits + prior + x[1:], axis=1)[cases, labels]
            return -weights @ likelihoods + _CAUTION * ((x[0] - 1) ** 2 + x[1:] @ x[1:])

        bounds = [(_LEAST_SCALE, None), *[(None, None)] * len(prior)]
        scale, *shifts = minimize(loss, [1, *np.zeros(len(prior))], bounds=bounds).x.tolist()
        offsets, thresholds = prior + shifts, prevalence.tolist()
        if len(prior) == 2:
            odds = (scale * logits + offsets) @ (-1, 1)
            cut = _youden(odds, labels == 1, prior[1] - prior[0])
            for name, least in (operating_point or {}).items():
                kept = positive if name == "sensitivity" else 1 - positive
                sign = 1 if kept else -1
                cut = sign * _cut_below(sign * odds, labels == kept, least)
            threshold = float(expit(np.clip(cut, -30, 30)))
            thresholds = [1 - threshold, threshold]
        return cls(scale, offsets.tolist(), thresholds)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return softmax(self.applied(logits), axis=-1)

    def applied(self, logits: np.ndarray) -> np.ndarray:
        return self.scale * logits.astype(float) + self.offsets


def _youden(scores: np.ndarray, positive: np.ndarray, usual: float) -> float:
    """The cut with the most sensitivity plus specificity, both smoothed; `usual` if none gains."""
    cuts = np.linspace(scores.min(), scores.max(), 201)
    width = 0.3 * scores.std() * len(scores) ** -0.2 + 1e-9
    above = expit((scores - cuts[:, None]) / width)
    gain = above[:, positive].mean(1) - above[:, ~positive].mean(1)
    return float(cuts[gain.argmax()]) if gain.max() > 0.05 else usual


def _cut_below(scores: np.ndarray, kept: np.ndarray, share: float) -> float:
    """A cut that this `share` of new cases like the `kept` ones can be expected to pass."""
    own = np.sort(scores[kept])
    last = own[max(int((len(own) + 1) * (1 - share) + 1e-9) - 1, 0)]
    return float(last + scores[scores < last].max(initial=last - 2)) / 2
