"""A CT run's test predictions: written for the user, and read back for the report."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nas3d.artifacts.files import checksum, read_json
from nas3d.artifacts.run import COHORT, PREDICTIONS, RESULT
from nas3d.ct.cohort.store import Cohort
from nas3d.ct.metrics import class_metrics, fold_summary
from nas3d.ct.scored import Scored
from nas3d.ct.sheets import write_sheet
from nas3d.errors import Nas3dError


class FoldTest(NamedTuple):
    scans: np.ndarray
    probabilities: np.ndarray
    thresholds: list[float]


def finding_folder(run: Path, cohort: Cohort, finding: int) -> Path:
    return run / f"finding-{finding + 1}" if cohort.findings else run


def record_test(folder: Path, cohort: Cohort, folds: Sequence[FoldTest]) -> Mapping[str, object]:
    """Write the predictions for a cohort with one label to `folder`, and return their metrics."""
    scans = np.concatenate([fold.scans for fold in folds])
    probabilities = np.concatenate([fold.probabilities for fold in folds])
    numbers = np.repeat(range(len(folds)), [len(fold.scans) for fold in folds])
    thresholds = [fold.thresholds for fold in folds]
    each_threshold, rows = np.array(thresholds)[numbers], []
    for index, own, limits in zip(scans, probabilities, each_threshold, strict=True):
        scan = cohort.scans[index]
        row = {"source": scan["source"], "patient": scan["patient"], "label": scan["label"]}
        rows.append(
            {**row, "fold": scan["fold"], "prediction": cohort.classes[np.argmax(own / limits)]}
            | {f"p_{name}": round(float(p), 9) for name, p in zip(cohort.classes, own, strict=True)}
        )
    write_sheet(folder / PREDICTIONS, rows)
    order = _by_content(cohort, scans)
    scored = Scored.of_cohort(cohort, scans[order], probabilities[order], each_threshold[order])
    each = [
        class_metrics(scored.among(numbers[order] == number), cohort.classes, cohort.positive)
        for number in np.unique(numbers)
        if len(folds) > 1
    ]
    return {
        **scored.metrics(),
        **(fold_summary(each) if each else {}),
        "thresholds": thresholds,
        "predictions_checksum": checksum(folder / PREDICTIONS),
    }


def _by_content(cohort: Cohort, scans: Iterable[int]) -> np.ndarray:
    """One order for the result and its report, which then draw the same resamples."""
    return np.argsort([cohort.scans[index]["hash"] for index in scans])


def tested(run: Path, finding: int = 0) -> tuple[list[str], Scored]:
    """The tested scans' content hashes, sorted, and those scans. Runs on one cohort pair up."""
    whole, result = Cohort.load(run / COHORT), read_json(run / RESULT, {}, sealed=True)
    cohort, path = whole.targets()[finding], finding_folder(run, whole, finding) / PREDICTIONS
    if whole.findings:
        result = result["findings"][cohort.positive]
    if (test := result.get("test")) is None:
        raise Nas3dError(f"{run} has no test scans")
    damaged, rows = Nas3dError(f"{path} is damaged or was edited: restore it"), cohort.scans
    splits = ("train", "val", "test") if "folds" in test else ("test",)
    scans = [index for index, row in enumerate(rows) if row["split"] in splits]
    scans.sort(key=lambda index: (rows[index]["fold"] or 0) * ("folds" in test))  # as written
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            cells = [row[-len(cohort.classes) :] for row in list(csv.reader(file))[1:]]
        probabilities = np.array(cells, float).reshape(len(scans), len(cohort.classes))
    except (ValueError, csv.Error) as error:
        raise damaged from error
    sums = np.allclose(probabilities.sum(1), 1, atol=1e-4)  # all that format 1 can be held to
    if not sums or test.get("predictions_checksum") not in (None, checksum(path)):
        raise damaged
    order = _by_content(cohort, scans)
    ordered, thresholds = np.array(scans)[order], np.ones_like(probabilities)
    if limits := test.get("thresholds"):
        thresholds = np.array([limits[rows[index]["fold"] or 0] for index in ordered])
    scored = Scored.of_cohort(cohort, ordered, probabilities[order], thresholds)
    return [rows[index]["hash"] for index in ordered], scored
