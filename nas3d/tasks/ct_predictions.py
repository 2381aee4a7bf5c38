"""Reads a CT run's test predictions back."""

from __future__ import annotations

import csv
from pathlib import Path

import numpy as np

from nas3d.artifacts.cohort import Cohort
from nas3d.artifacts.run import COHORT, PREDICTIONS
from nas3d.runtime.class_metrics import Cases


def tested_cases(run: Path) -> tuple[list[str], Cases]:
    """The tested scans' content hashes, sorted, and their cases. Runs on one cohort pair up."""
    cohort = Cohort.load(run / COHORT)
    by_source = {scan["source"].encode(errors="replace").decode(): scan for scan in cohort.scans}
    with (run / PREDICTIONS).open(encoding="utf-8-sig", newline="") as file:
        rows = [
            (by_source[row[0]], row[-len(cohort.classes) :]) for row in list(csv.reader(file))[1:]
        ]
    scans, chances = zip(*sorted(rows, key=lambda row: row[0]["hash"]), strict=True)
    labels = [cohort.classes.index(scan["label"]) for scan in scans]
    cases = Cases.of_scans(labels, np.array(chances, float), [scan["patient"] for scan in scans])
    return [scan["hash"] for scan in scans], cases
