"""Predicts any subnet's validation error from those that its run scored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nas3d.space import Arch, Space

_PENALTIES = np.geomspace(0.01, 100, 13)
_TREND = 3.0  # lets "larger is better" be learnt from few scores, before any single choice is


class AccuracyModel:
    """Ridge regression of the log error on each step from one option of a choice to the next."""

    def __init__(self, space: Space, scores: Sequence[dict[str, Any]], objective: str) -> None:
        self._space = space
        steps = np.array([self._steps(score["arch"]) for score in scores])
        errors = np.log([score["figures"][objective] + 1e-3 for score in scores])
        self._centre, self._mean = steps.mean(0), errors.mean()
        inputs, targets = steps - self._centre, errors - self._mean

        def fit(penalty: float) -> tuple[float, np.ndarray]:
            solver = np.linalg.solve(
                inputs.T @ inputs + penalty * np.eye(inputs.shape[1]), inputs.T
            )
            leverage = np.einsum("ij,ji->i", inputs, solver) + 1 / len(inputs)
            left_out = (targets - inputs @ solver @ targets) / np.maximum(1 - leverage, 1e-6)
            return float(np.sqrt(np.mean(left_out**2))), solver @ targets

        self.spread, self._effects = min(map(fit, _PENALTIES), key=lambda result: result[0])
        """The leave-one-out error of the log, which is about the relative error."""

    def __call__(self, arch: Arch) -> float:
        return float(np.exp(self._mean + (self._steps(arch) - self._centre) @ self._effects))

    def _steps(self, arch: Arch) -> np.ndarray:
        active = self._space.active(arch)
        taken = [
            name in active and options.index(active[name]) >= step
            for name, options in self._space.choices.items()
            for step in range(1, len(options))
        ]
        return np.array([*taken, _TREND * sum(taken) / max(len(taken), 1) ** 0.5], float)
