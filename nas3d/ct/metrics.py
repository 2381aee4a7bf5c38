"""A classifier's metrics, per patient, with 95% intervals."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypedDict, cast

import numpy as np

from nas3d.ct.intervals import Interval, auc_score_interval, clopper_pearson, of_mean, percentiles
from nas3d.ct.probability_metrics import (
    UNDEFINED,
    Estimate,
    bounded_mean,
    calibration_slope,
    pr_auc,
)

OF_A_POSITIVE_CLASS = ("sensitivity", "specificity", "precision", "npv", "f1", "pr_auc")
OF_ANY_CLASSES = ("auc", "accuracy", "balanced_accuracy", "brier", "calibration_slope")
NAMES = (*OF_ANY_CLASSES[:3], *OF_A_POSITIVE_CLASS, *OF_ANY_CLASSES[3:])
FEW_PATIENTS = 10
_RESAMPLES = 2000
_BLOCK = 100  # resamples held in memory at once


class ClassMetrics(TypedDict):
    """Each metric also has its interval, as `auc_ci`. An undefined one is None."""

    auc: float | None
    auc_ci: list[float] | None
    accuracy: float | None
    balanced_accuracy: float | None
    sensitivity: float | None
    specificity: float | None
    precision: float | None
    npv: float | None
    f1: float | None
    pr_auc: float | None
    brier: float | None
    calibration_slope: float | None
    recall: dict[str, float | None]
    recall_ci: dict[str, list[float] | None]
    classes: list[str]
    positive: str | None
    confusion: list[list[int]]
    undefined: list[str]
    """Why some metrics are."""
    n: int
    patients: int
    too_few: bool
    """Whether a class has under `FEW_PATIENTS`."""


class Fold(TypedDict):
    auc: float | None
    undefined: list[str]


class FoldSummary(TypedDict):
    auc_mean: float | None
    folds_with_auc: int
    folds: list[Fold]


@dataclass(frozen=True)
class Cases:
    labels: np.ndarray
    probabilities: np.ndarray
    """(cases, classes)"""
    called: np.ndarray
    patients: np.ndarray
    """Numbered from 0."""

    @classmethod
    def of_scans(
        cls,
        labels: Iterable[int],
        probabilities: np.ndarray,
        patients: Iterable[Hashable],
        thresholds: np.ndarray | Sequence[float] | float = 1.0,
    ) -> Cases:
        """A patient is one case, with the mean of their scans, unless those differ in label.

        A case is called the class that most exceeds its threshold. Each scan may have its own.
        """
        scans, truth, margins = defaultdict(list), list(labels), probabilities / thresholds
        for index, patient in enumerate(patients):
            scans[patient].append(index)
        rows = []
        for number, own in enumerate(scans.values()):
            agreed = len({truth[index] for index in own}) == 1
            for group in [own] if agreed else [[index] for index in own]:
                called = margins[group].mean(0).argmax()
                rows.append((truth[group[0]], probabilities[group].mean(0), called, number))
        return cls(*map(np.array, zip(*rows, strict=True)))

    @property
    def _classes(self) -> range:
        return range(self.probabilities.shape[1])

    def resampled_auc(self) -> np.ndarray:
        """On each bootstrap resample of patients. The same patients give the same resamples."""
        rng, count = np.random.default_rng(0), self.patients.max() + 1
        draws = (
            rng.multinomial(count, np.full(count, 1 / count), _BLOCK)
            for _ in range(_RESAMPLES // _BLOCK)
        )
        return np.concatenate([self._aucs(each[:, self.patients]).mean(0) for each in draws])

    def _aucs(self, weights: np.ndarray) -> np.ndarray:
        """Of the second of two classes, or of each of more against the rest."""
        classes = self._classes[len(self._classes) == 2 :]
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.array(
                [_auc(self.probabilities[:, c], self.labels == c, weights) for c in classes]
            )

    def _patients_among(self, cases: np.ndarray) -> int:
        return len(set(self.patients[cases].tolist()))

    def share(self, hits: np.ndarray, among: np.ndarray) -> Estimate:
        """NaN if there is no such case."""
        if not among.any():
            return UNDEFINED
        share = float(hits[among].mean())
        return share, clopper_pearson(share, self._patients_among(among))

    def recall(self, index: int) -> Estimate:
        return self.share(self.called == index, self.labels == index)

    def estimates(self, positive: int | None = 1) -> dict[str, Estimate]:
        """Each metric and its interval. Over two classes are averaged, each against the rest."""
        classes = (
            self._classes if len(self._classes) > 2 else [] if positive is None else [positive]
        )
        parts = defaultdict(list, balanced_accuracy=[self.recall(c) for c in self._classes])
        parts["accuracy"].append(self.share(self.called == self.labels, self.labels >= 0))
        for truth, said in ((self.labels == c, self.called == c) for c in classes):
            parts["sensitivity"].append(self.share(said, truth))
            parts["specificity"].append(self.share(~said, ~truth))
            parts["precision"].append(self.share(truth, said))
            parts["npv"].append(self.share(~truth, ~said))
            overlap, (low, high) = self.share(truth & said, truth | said)  # F1 rises with it
            f1, low, high = (2 * x / (1 + x) for x in (overlap, low, high))
            parts["f1"].append((f1, (low, high)))
        aucs = self._aucs(np.ones((1, len(self.labels))))[:, 0].tolist()
        for index, auc in zip(self._classes[-len(aucs) :], aucs, strict=True):
            counts = (self._patients_among(x) for x in (self.labels == index, self.labels != index))
            parts["auc"].append((auc, auc_score_interval(auc, *counts) if auc >= 0 else (auc, auc)))
        return {name: _mean(own) for name, own in parts.items()}

    def probability_estimates(self, positive: int | None) -> dict[str, Estimate]:
        """As `estimates`, for the metrics of the probabilities themselves."""
        count = len(self._classes)
        classes = self._classes if count > 2 else [1 if positive is None else positive]
        each = [(self.labels == c, self.probabilities[:, c]) for c in classes]
        errors = np.square(self.probabilities - np.eye(count)[self.labels]).sum(1) / 2
        brier, (low, high) = bounded_mean(errors, self.patients)
        times = 1 if count == 2 else 2
        estimates = {
            "brier": (times * brier, (times * low, times * high)),
            "calibration_slope": _mean([calibration_slope(*own) for own in each]),
        }
        if count > 2 or positive is not None:
            estimates["pr_auc"] = _mean([pr_auc(t, p, self._patients_among(t)) for t, p in each])
        return estimates

    def fewest_patients(self) -> int:
        """Of any class."""
        return min(self._patients_among(self.labels == c) for c in self._classes)

    def point(self, positive: int | None = 1) -> dict[str, float]:
        return {name: value for name, (value, _) in self.estimates(positive).items()}


def _mean(estimates: Sequence[Estimate]) -> Estimate:
    values, intervals = zip(*estimates, strict=True)
    return float(np.mean(values)), of_mean(values, intervals)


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


def class_metrics(cases: Cases, classes: Sequence[str], positive: str | None) -> ClassMetrics:
    index = None if positive is None else classes.index(positive)
    estimates = cases.estimates(index) | cases.probability_estimates(index)
    auc, ends = estimates["auc"]
    if resampled := percentiles(cases.resampled_auc()):  # which allows for uneven spreads
        estimates["auc"] = auc, (min(ends[0], resampled[0]), max(ends[1], resampled[1]))
    metrics: dict[str, object] = {}
    for name in NAMES:
        metrics[name], metrics[f"{name}_ci"] = _rounded(*estimates.get(name, (np.nan, ends)))
    recalls = {name: _rounded(*cases.recall(index)) for index, name in enumerate(classes)}
    confusion = np.zeros((len(classes), len(classes)), int)
    np.add.at(confusion, (cases.labels, cases.called), 1)
    undefined = [
        f"no case {verb} '{name}'"
        for verb, counts in (("is", confusion.sum(1)), ("was called", confusion.sum(0)))
        for name, count in zip(classes, counts, strict=True)
        if not count and None in metrics.values()
    ]
    if (cases.probabilities == cases.probabilities[0]).all() and len(cases.labels) > 1:
        undefined.append("every case has the same probability, so there is no calibration slope")
    elif metrics["calibration_slope"] is None and metrics["auc"] is not None:
        undefined.append("the classes do not overlap, so any steep calibration slope fits")
    if len(classes) == 2 and positive is None:
        undefined.append("no class is known to be the positive one: name it with `positive`")
    metrics |= {
        "recall": {name: value for name, (value, _) in recalls.items()},
        "recall_ci": {name: interval for name, (_, interval) in recalls.items()},
        "classes": list(classes),
        "positive": positive,
        "confusion": confusion.tolist(),
        "undefined": undefined,
        "n": len(cases.labels),
        "patients": int(cases.patients.max()) + 1,
        "too_few": cases.fewest_patients() < FEW_PATIENTS,
    }
    return cast(ClassMetrics, metrics)


def _rounded(value: float, ends: Interval) -> tuple[float | None, list[float] | None]:
    if np.isnan(value):
        return None, None
    return round(float(value), 4), [round(float(end), 4) for end in ends]


def auc_difference(ours: Cases, theirs: Cases) -> tuple[float, Interval | None]:
    """Of two models on the same cases, paired.

    Resamples that never differ, or of a class with few patients, would give too narrow an interval.
    It is then as if the models were unpaired.
    """
    (a, a_ends), (b, b_ends) = ours.estimates()["auc"], theirs.estimates()["auc"]
    ends = percentiles(ours.resampled_auc() - theirs.resampled_auc())
    if ends and (ends[1] - ends[0] < 1e-3 or ours.fewest_patients() < FEW_PATIENTS):
        low, high = of_mean([a, -b], [a_ends, (-b_ends[1], -b_ends[0])])
        ends = 2 * low, 2 * high
    return a - b, ends


def fold_summary(folds: Sequence[ClassMetrics]) -> FoldSummary:
    """The mean AUC of those folds that have one."""
    known = [fold["auc"] for fold in folds if fold["auc"] is not None]
    return {
        "auc_mean": round(float(np.mean(known)), 4) if known else None,
        "folds_with_auc": len(known),
        "folds": [{"auc": fold["auc"], "undefined": fold["undefined"]} for fold in folds],
    }
