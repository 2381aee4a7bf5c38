"""How well facts other than the picture predict a label."""

from __future__ import annotations

import logging
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from nas3d.ct.cohort.facts import as_numbers
from nas3d.ct.cohort.listing import Entry
from nas3d.ct.cohort.splits import FOLDS
from nas3d.ct.metrics import Cases
from nas3d.ct.preprocessing import Survey
from nas3d.ct.scans.scan import Header

SHORTCUT_AUC = 0.75
_TREES = 30
log = logging.getLogger("nas3d")


class Audited(Protocol):
    @property
    def entry(self) -> Entry: ...

    @property
    def header(self) -> Header: ...

    @property
    def survey(self) -> Survey: ...


def audit(scans: Sequence[Audited], labels: np.ndarray, what: str) -> dict[str, float | None]:
    facts = {}
    for name in dict.fromkeys(["scanner", *(n for scan in scans for n in scan.header.settings)]):
        values = np.array([scan.header.settings.get(name, "") for scan in scans])
        # Whether a value is there at all can tell as much, as with a contrast agent's name.
        common = [value for value, _ in Counter(values.tolist()).most_common(64)]
        facts[name] = np.column_stack([values[:, None] == common, values == ""])
    facts["spacing"] = np.round([scan.survey.spacing for scan in scans], 3)
    facts["slices"] = np.array([scan.survey.shape[:1] for scan in scans])
    facts["object_size"] = np.round([[scan.survey.object_size] for scan in scans], 3)
    for name in scans[0].entry.facts:
        facts[f"{name} (sheet)" if name in facts else name] = as_numbers(
            [scan.entry.facts[name] for scan in scans]
        )
    patients = [scan.entry.patient for scan in scans]
    aucs = {name: shortcut_auc(values, labels, patients) for name, values in facts.items()}
    for name, auc in aucs.items():
        if auc is not None and auc >= SHORTCUT_AUC:
            log.warning(
                "%s alone predicts %s with AUC %.2f: a model may learn that instead",
                *(name.replace("_", " "), what, auc),
            )
    return aucs


def shortcut_auc(facts: np.ndarray, labels: np.ndarray, patients: Sequence[str]) -> float | None:
    """The cross-validated AUC from `facts` alone, by the better of a forest and a line."""
    if len(set(labels)) < 2 or min(len(set(patients)), int(np.bincount(labels).max())) < 2:
        return None
    labels = np.unique(labels, return_inverse=True)[1]
    if (facts == facts[0]).all():
        return 0.5
    forest = RandomForestClassifier(_TREES, min_samples_leaf=1 + len(labels) // 25, random_state=0)
    models = (forest, make_pipeline(StandardScaler(), LogisticRegression()))
    aucs = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about rare classes, whose folds are passed over here
        folds = StratifiedGroupKFold(min(FOLDS, len(set(patients)), int(np.bincount(labels).max())))
        for fit, held in folds.split(facts, labels, patients):
            if set(labels[fit]) == set(labels[held]) == set(labels):
                probabilities = [
                    m.fit(facts[fit], labels[fit]).predict_proba(facts[held]) for m in models
                ]
                aucs.append(
                    [
                        Cases.of_scans(labels[held], each, held).point()["auc"]
                        for each in probabilities
                    ]
                )
    return round(float(np.mean(aucs, axis=0).max()), 3) if aucs else None
