"""Tested scans, and their metrics: overall, by subgroup, and against the sheet's columns alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypedDict

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from nas3d.ct.cohort.facts import Facts, as_groups, as_numbers
from nas3d.ct.cohort.store import UNLABELLED, Cohort
from nas3d.ct.metrics import Cases, ClassMetrics, auc_difference, class_metrics

_OF_A_SUBGROUP = ("auc", "sensitivity", "specificity", "accuracy")


class Baseline(TypedDict):
    """A logistic regression on the sheet's other `columns`, tested on the same cases."""

    columns: list[str]
    auc: float | None
    auc_ci: list[float] | None
    difference: float | None
    """The model's AUC less the baseline's, paired."""
    difference_ci: list[float] | None


class StudyMetrics(ClassMetrics, total=False):
    subgroups: dict[str, dict[str, dict[str, object]]]
    baseline: Baseline


@dataclass(frozen=True)
class Scored:
    classes: Sequence[str]
    positive: str | None
    labels: np.ndarray
    patients: np.ndarray
    probabilities: np.ndarray
    thresholds: np.ndarray
    """(scans, classes), like the probabilities."""
    facts: Sequence[Facts]
    baseline: np.ndarray | None
    """Its probabilities, if there are facts."""

    @classmethod
    def of_cohort(
        cls, cohort: Cohort, scans: np.ndarray, probabilities: np.ndarray, thresholds: np.ndarray
    ) -> Scored:
        """Of those `scans` of a cohort with one label: its test split, or all of its folds."""
        rows = cohort.scans
        labels = np.array([cohort.classes.index(row["label"]) for row in rows])
        facts = [row.get("facts", {}) for row in rows]
        folds = np.where([row["split"] == UNLABELLED for row in rows], np.nan, -1)
        folds[scans] = [rows[scan]["fold"] or 0 for scan in scans]
        baseline = baseline_probabilities(facts, labels, folds, len(cohort.classes))
        return cls(
            cohort.classes,
            cohort.positive,
            labels[scans],
            np.array([rows[scan]["patient"] for scan in scans]),
            probabilities,
            thresholds,
            [facts[scan] for scan in scans],
            None if baseline is None else baseline[scans],
        )

    @cached_property
    def cases(self) -> Cases:
        return self.among(np.ones(len(self.labels), bool))

    def among(self, scans: np.ndarray) -> Cases:
        labels, patients = self.labels[scans].tolist(), self.patients[scans].tolist()
        return Cases.of_scans(labels, self.probabilities[scans], patients, self.thresholds[scans])

    def metrics(self) -> StudyMetrics:
        overall = StudyMetrics(**class_metrics(self.cases, self.classes, self.positive))
        if self.baseline is not None:
            overall["subgroups"] = {name: self._subgroups(name) for name in self.facts[0]}
            overall["baseline"] = self._against(self.baseline)
        return overall

    def _subgroups(self, name: str) -> dict[str, dict[str, object]]:
        kept = ("patients", "too_few", *(x + end for x in _OF_A_SUBGROUP for end in ("", "_ci")))
        groups = {}
        for group, scans in as_groups(name, [facts[name] for facts in self.facts]).items():
            metrics = dict(class_metrics(self.among(scans), self.classes, self.positive))
            groups[group] = {key: metrics[key] for key in kept}
        return groups

    def _against(self, probabilities: np.ndarray) -> Baseline:
        cases = Cases.of_scans(self.labels.tolist(), probabilities, self.patients.tolist())
        metrics = class_metrics(cases, self.classes, self.positive)
        gap, ends = auc_difference(self.cases, cases)
        return Baseline(
            columns=list(self.facts[0]),
            auc=metrics["auc"],
            auc_ci=metrics["auc_ci"],
            difference=None if np.isnan(gap) else round(gap, 4),
            difference_ci=ends and [round(end, 4) for end in ends],
        )


def baseline_probabilities(
    facts: Sequence[Facts], labels: np.ndarray, folds: np.ndarray, classes: int
) -> np.ndarray | None:
    """Each fold's, from a fit to the rest. Scans of fold -1 only train, and those of NaN do not."""
    if not facts[0]:
        return None
    features = np.hstack([as_numbers([own[name] for own in facts]) for name in facts[0]])
    probabilities = np.full((len(labels), classes), 1 / classes)
    for fold in np.unique(folds[folds >= 0]):
        fitted = (folds != fold) & np.isfinite(folds)
        if len(set(labels[fitted])) == classes:
            model = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))
            model.fit(features[fitted], labels[fitted])
            probabilities[folds == fold] = model.predict_proba(features[folds == fold])
    return probabilities
