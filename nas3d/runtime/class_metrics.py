"""A classifier's figures, per patient, with intervals from resampling patients."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_RESAMPLES = 2000
_BLOCK = 100  # resamples held in memory at once


@dataclass(frozen=True)
class Cases:
    labels: np.ndarray
    chances: np.ndarray
    """(cases, classes)"""
    patients: np.ndarray
    """Numbered from 0."""

    @classmethod
    def of_scans(
        cls, labels: Sequence[int], chances: np.ndarray, patients: Sequence[Hashable]
    ) -> Cases:
        """A patient is one case, with the mean of their scans, unless those differ in label."""
        scans = defaultdict(list)
        for index, patient in enumerate(patients):
            scans[patient].append(index)
        rows = []
        for number, own in enumerate(scans.values()):
            agreed = len({labels[index] for index in own}) == 1
            for group in [own] if agreed else [[index] for index in own]:
                rows.append((labels[group[0]], chances[group].mean(0), number))
        return cls(*map(np.array, zip(*rows, strict=True)))

    def resampled(self) -> dict[str, np.ndarray]:
        """Each figure on each bootstrap resample. The same patients give the same resamples."""
        rng, count = np.random.default_rng(0), self.patients.max() + 1
        blocks = [
            self.weighted(
                rng.multinomial(count, np.full(count, 1 / count), _BLOCK)[:, self.patients]
            )
            for _ in range(_RESAMPLES // _BLOCK)
        ]
        return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}

    def weighted(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        """The figures for each row of case `weights`; NaN where one is undefined.

        Of two classes, the second is positive. More are averaged, each against the rest.
        """
        classes = np.arange(self.chances.shape[1])
        truth, said = self.labels[:, None] == classes, self.chances.argmax(1)[:, None] == classes
        hits, actual, called = (weights @ table for table in (truth & said, truth, said))
        total = weights.sum(1, keepdims=True)
        scored = classes[1:] if len(classes) == 2 else classes
        with np.errstate(invalid="ignore", divide="ignore"):
            each = {
                "auc": np.stack(
                    [_auc(self.chances[:, c], truth[:, c], weights) for c in classes], 1
                ),
                "sensitivity": hits / actual,
                "specificity": (total - actual - called + hits) / (total - actual),
                "precision": hits / called,
                "f1": 2 * hits / (actual + called),
            }
        return {
            "accuracy": hits.sum(1) / total[:, 0],
            "balanced_accuracy": each["sensitivity"].mean(1),
            **{name: values[:, scored].mean(1) for name, values in each.items()},
        }

    def point(self) -> dict[str, float]:
        return {k: float(v[0]) for k, v in self.weighted(np.ones((1, len(self.labels)))).items()}


def _auc(scores: np.ndarray, positive: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The chance that a positive outscores a negative, ties counting half."""
    order = np.argsort(scores[~positive])
    ranked = scores[~positive][order]
    below = np.pad(weights[:, ~positive][:, order].cumsum(1), ((0, 0), (1, 0)))
    beaten = sum(
        below[:, ranked.searchsorted(scores[positive], side)] for side in ("left", "right")
    )
    own = weights[:, positive]
    return (own * beaten / 2).sum(1) / (own.sum(1) * below[:, -1])


def interval(values: np.ndarray) -> list[float] | None:
    defined = values[np.isfinite(values)]
    return np.percentile(defined, (2.5, 97.5)).round(4).tolist() if defined.size else None


def class_figures(cases: Cases, classes: Sequence[str]) -> dict[str, Any]:
    """An undefined figure is None, and `undefined` says why."""
    figures: dict[str, Any] = {}
    resampled = cases.resampled()
    for name, value in cases.point().items():
        figures[name] = round(value, 4) if np.isfinite(value) else None
        figures[f"{name}_ci"] = interval(resampled[name])
    confusion = np.zeros((len(classes), len(classes)), int)
    np.add.at(confusion, (cases.labels, cases.chances.argmax(1)), 1)
    undefined = [
        f"no case {verb} '{name}'"
        for verb, counts in (("is", confusion.sum(1)), ("was called", confusion.sum(0)))
        for name, count in zip(classes, counts, strict=True)
        if not count
    ]
    return figures | {
        "classes": list(classes),
        "positive": classes[1] if len(classes) == 2 else None,
        "confusion": confusion.tolist(),
        "undefined": undefined if None in figures.values() else [],
        "n": len(cases.labels),
        "patients": int(cases.patients.max()) + 1,
    }


def fold_summary(folds: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The mean AUC of those folds that have one."""
    known = [fold["auc"] for fold in folds if fold["auc"] is not None]
    return {
        "auc_mean": round(float(np.mean(known)), 4) if known else None,
        "folds_with_auc": len(known),
        "folds": [{"auc": fold["auc"], "undefined": fold["undefined"]} for fold in folds],
    }
