"""Patient-level splits, and how well facts other than the picture predict the label."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from nas3d.ct.cohort.listing import Entry
from nas3d.ct.metrics import Cases
from nas3d.errors import Nas3dError

FOLDS = 5


def check_given_splits(entries: Sequence[Entry]) -> None:
    splits: dict[str, str] = {}
    for entry in entries:
        if bool(entry.split) != bool(entries[0].split):
            lacking = entries[0] if entry.split else entry
            raise Nas3dError(f"{lacking.source} has no split: give every row one, or none")
        if splits.setdefault(entry.patient, entry.split) != entry.split:
            raise Nas3dError(
                f"patient {entry.patient} is in both {splits[entry.patient]} and {entry.split}: "
                "all of a patient's scans must be in one split"
            )


def assign_folds(labels: Sequence[str], patients: Sequence[str]) -> np.ndarray:
    """A fold for each scan: stratified, and the same for all of a patient's scans."""
    for name in sorted(set(labels)):
        count = len({p for p, label in zip(patients, labels, strict=True) if label == name})
        if count < FOLDS:
            raise Nas3dError(f"class '{name}' has {count} usable patients; a split needs {FOLDS}")
    folds = np.zeros(len(labels), int)
    # Shuffled here, as older releases of scikit-learn lose the stratification when they shuffle.
    names, groups = np.unique(patients, return_inverse=True)
    groups = np.random.default_rng(0).permutation(len(names))[groups]
    for fold, (_, held) in enumerate(StratifiedGroupKFold(FOLDS).split(folds, labels, groups)):
        folds[held] = fold
    return folds


def split_of_fold(fold: int, test_fold: int = 0) -> str:
    return {0: "test", 1: "val"}.get((fold - test_fold) % FOLDS, "train")


def freeze(entries: Sequence[Entry]) -> list[tuple[str, int | None]]:
    """Each scan's split, and its fold unless the user gave the splits."""
    if not entries[0].split:
        folds = assign_folds([e.label for e in entries], [e.patient for e in entries])
        return [(split_of_fold(fold), fold) for fold in folds.tolist()]
    splits = [entry.split for entry in entries]
    training = [index for index, split in enumerate(splits) if split == "train"]
    if not training:
        raise Nas3dError("no usable scan has the split 'train'")
    if "val" not in splits:
        chosen = [entries[index] for index in training]
        folds = assign_folds([e.label for e in chosen], [e.patient for e in chosen])
        for index in np.array(training)[folds == 0]:
            splits[index] = "val"
    return [(split, None) for split in splits]


def shortcut_auc(facts: np.ndarray, labels: np.ndarray, patients: Sequence[str]) -> float | None:
    """The cross-validated AUC from `facts` alone, by the better of a forest and a line."""
    if (facts == facts[0]).all():
        return 0.5
    forest = RandomForestClassifier(30, min_samples_leaf=1 + len(labels) // 25, random_state=0)
    models = (forest, make_pipeline(StandardScaler(), LogisticRegression()))
    aucs = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about rare classes, whose folds are passed over here
        folds = StratifiedGroupKFold(min(FOLDS, len(set(patients)), np.bincount(labels).max()))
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
