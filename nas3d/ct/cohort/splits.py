"""Patient-level splits."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold

from nas3d.ct.cohort.listing import Entry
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


def _folds_of_findings(entries: Sequence[Entry]) -> np.ndarray:
    """Patients with the rarest findings are dealt first, to the fold with fewest like them."""
    names, groups = np.unique([entry.patient for entry in entries], return_inverse=True)
    if len(names) < 2 * FOLDS:
        raise Nas3dError(f"there are {len(names)} usable patients; a split needs {2 * FOLDS}")
    has = np.zeros((len(names), len(entries[0].findings) + 1), bool)
    np.logical_or.at(has, groups, [[*map(bool, e.findings.values()), True] for e in entries])
    weights = has / np.maximum(has.sum(0), 1) ** 2
    order = np.random.default_rng(0).permutation(len(names))
    counts, folds = np.zeros((FOLDS, has.shape[1])), np.zeros(len(names), int)
    for patient in sorted(order, key=lambda patient: -weights[patient].max()):
        folds[patient] = np.argmin(counts @ weights[patient])
        counts[folds[patient]] += has[patient]
    return folds[groups]


def _folds(entries: Sequence[Entry]) -> np.ndarray:
    if entries[0].findings:
        return _folds_of_findings(entries)
    return assign_folds([e.label for e in entries], [e.patient for e in entries])


def split_of_fold(fold: int, test_fold: int = 0) -> str:
    return {0: "test", 1: "val"}.get((fold - test_fold) % FOLDS, "train")


def freeze(entries: Sequence[Entry]) -> list[tuple[str, int | None]]:
    """Each scan's split, and its fold unless the user gave the splits."""
    if not entries[0].split:
        return [(split_of_fold(fold), fold) for fold in _folds(entries).tolist()]
    splits = [entry.split for entry in entries]
    training = [index for index, split in enumerate(splits) if split == "train"]
    if not training:
        raise Nas3dError("no usable scan has the split 'train'")
    if "val" not in splits:
        folds = _folds([entries[index] for index in training])
        for index in np.array(training)[folds == 0]:
            splits[index] = "val"
    return [(split, None) for split in splits]
