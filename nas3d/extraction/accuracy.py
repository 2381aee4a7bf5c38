"""Predicts any subnet's validation error from those that its run scored."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from nas3d.artifacts.run import Score
from nas3d.space import Arch, Space

_PENALTIES = np.geomspace(1e-3, 10, 13)
_TREND = 3.0  # lets "larger is better" be learnt from few scores, before any single choice is
_PAIRS = 0.1  # the weight of two choices' joint effect, beside each one's own


class AccuracyModel:
    """Kernel ridge regression of the log error, on each step from one option to the next."""

    def __init__(
        self,
        space: Space,
        scores: Sequence[Score],
        error: Callable[[dict[str, float]], float],
    ) -> None:
        self._space = space
        steps = np.array([self._steps(score["arch"]) for score in scores])
        errors = np.log([error(score["figures"]) + 1e-3 for score in scores])
        self._centre, self._mean = steps.mean(0), errors.mean()
        self._known = steps - self._centre
        self._scale = (self._known**2).sum(1).mean() + 1e-9
        kernel = self._kernel(steps)

        def fit(penalty: float) -> tuple[float, np.ndarray]:
            inverse = np.linalg.inv(kernel + penalty * np.eye(len(kernel)))
            weights = inverse @ (errors - self._mean)
            left_out = weights / inverse.diagonal()  # each score's miss, had it been held out
            return float(np.mean(left_out**2)), weights

        self._weights = min(map(fit, _PENALTIES), key=lambda result: result[0])[1]

    def __call__(self, arch: Arch) -> float:
        return float(np.exp(self._mean + self._kernel(self._steps(arch)) @ self._weights))

    def _kernel(self, steps: np.ndarray) -> np.ndarray:
        alike = (steps - self._centre) @ self._known.T / self._scale
        return 1 + alike + _PAIRS * alike**2

    def _steps(self, arch: Arch) -> np.ndarray:
        active = self._space.active(arch)
        taken = [
            name in active and options.index(active[name]) >= step
            for name, options in self._space.choices.items()
            for step in range(1, len(options))
        ]
        return np.array([*taken, _TREND * sum(taken) / max(len(taken), 1) ** 0.5], float)
