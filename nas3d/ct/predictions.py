"""A CT run's test predictions: written for the user, and read back for the report."""

from __future__ import annotations

import csv
from pathlib import Path

import numpy as np

from nas3d.artifacts.files import checksum, read_json
from nas3d.artifacts.run import COHORT, PREDICTIONS, RESULT
from nas3d.ct.cohort.store import Cohort
from nas3d.ct.metrics import Cases
from nas3d.ct.sheets import write_sheet
from nas3d.errors import Nas3dError


def write_predictions(
    run: Path, cohort: Cohort, scans: np.ndarray, probabilities: np.ndarray, thresholds: np.ndarray
) -> str:
    """A row for each of the cohort's `scans`. Returns the file's checksum."""
    rows = []
    for index, own, limits in zip(scans, probabilities, thresholds, strict=True):
        scan = cohort.scans[index]
        row = {"source": scan["source"], "patient": scan["patient"], "label": scan["label"]}
        rows.append(
            {**row, "fold": scan["fold"], "prediction": cohort.classes[np.argmax(own / limits)]}
            | {f"p_{name}": round(float(p), 9) for name, p in zip(cohort.classes, own, strict=True)}
        )
    write_sheet(run / PREDICTIONS, rows)
    return checksum(run / PREDICTIONS)


def tested_cases(run: Path) -> tuple[list[str], Cases]:
    """The tested scans' content hashes, sorted, and their cases. Runs on one cohort pair up."""
    cohort, path = Cohort.load(run / COHORT), run / PREDICTIONS
    test = read_json(run / RESULT, {"test": dict}, sealed=True)["test"]
    damaged = Nas3dError(f"{path} is damaged or was edited: restore it")
    tested = [s for s in cohort.scans if "folds" in test or s["split"] == "test"]
    tested.sort(key=lambda scan: (scan["fold"] or 0) * ("folds" in test))  # as they were written
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [row[-len(cohort.classes) :] for row in list(csv.reader(file))[1:]]
        probabilities = np.array(rows, float).reshape(len(tested), len(cohort.classes))
    except (ValueError, csv.Error) as error:
        raise damaged from error
    whole = np.allclose(probabilities.sum(1), 1, atol=1e-4)  # all that format 1 can be held to
    if not whole or test.get("predictions_checksum") not in (None, checksum(path)):
        raise damaged
    order = np.argsort([scan["hash"] for scan in tested])
    scans, limits = [tested[index] for index in order], test.get("thresholds")
    cases = Cases.of_scans(
        [cohort.classes.index(scan["label"]) for scan in scans],
        probabilities[order],
        [scan["patient"] for scan in scans],
        np.array([limits[scan["fold"] or 0] for scan in scans]) if limits else 1,
    )
    return [scan["hash"] for scan in scans], cases
