"""`nas3d.cohort`: from raw scans and labels to a cohort that accounts for every file."""

from __future__ import annotations

import itertools
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TypedDict

import numpy as np

from nas3d.artifacts.files import new_results, protect
from nas3d.artifacts.progress import progress
from nas3d.ct.cohort.checks import Checked, checked_scans
from nas3d.ct.cohort.label_sheet import Columns
from nas3d.ct.cohort.labels import ANY_FINDING, NO_FINDING, ordered_classes, positive_class
from nas3d.ct.cohort.listing import LeftOut
from nas3d.ct.cohort.patients import identifying
from nas3d.ct.cohort.shortcuts import audit
from nas3d.ct.cohort.sources import list_scans
from nas3d.ct.cohort.splits import freeze
from nas3d.ct.cohort.store import FILES, Cohort, Row
from nas3d.ct.preprocessing import Preprocessing
from nas3d.ct.scans.files import read_scan
from nas3d.errors import Nas3dError

_NAMED_IN_LOG = 10
_LEAST_WITH_FINDING = 3
log = logging.getLogger("nas3d")


class Summary(TypedDict):
    scans: int
    patients: int
    splits: dict[str, dict[str, int]]
    positive: str | None
    series: list[str]
    left_out: list[LeftOut]
    shortcuts: dict[str, float | None]
    preprocessing: dict[str, object]
    synthetic: bool
    findings: dict[str, int]
    """If there are several, how many scans have each."""


class CohortResult(Summary):
    cohort: str


def cohort(
    data: str | Path,
    out: str | Path,
    labels: str | Path | None = None,
    *,
    window: Sequence[float] | None = None,
    positive: str | None = None,
    series: str | Sequence[str] = (),
    patient_column: str | None = None,
    path_column: str | None = None,
    label_column: str | Sequence[str] = (),
    label_map: Mapping[str, str] | None = None,
    synthetic: bool = False,
    overwrite: bool | None = False,
) -> CohortResult:
    """Check, split and cache the scans of `data` in the folder `out`, and return a summary.

    `positive` names the class that sensitivity is about. `series` are words of the descriptions of
    the DICOM series to use, the best first. The `_column` options name the sheet's columns; several
    label columns are findings. `label_map` gives other spellings to labels.
    """
    columns = Columns.of(patient_column, path_column, label_column, label_map)
    protect([Path(data), Path(labels or data)], [Path(out, name) for name in FILES])
    with new_results(Path(out), FILES, overwrite) as draft:
        listing = list_scans(Path(data), Path(labels) if labels else None, columns)
        scans, series = checked_scans(listing, [series] if isinstance(series, str) else series)
        report_left_out(listing.left_out)
        findings = _learnable(scans, labels or data)
        classes = sorted({scan.entry.label for scan in scans})
        if findings:
            if positive:
                raise Nas3dError("positive is for one label column: each finding is its own")
            classes = [NO_FINDING, ANY_FINDING]
        if len(classes) < 2:
            found = f"only those of '{classes[0]}'" if classes else "none"
            raise Nas3dError(
                f"{data} needs usable scans of two classes, and has {found}. "
                "Labels come from a sheet, or from folders such as CLASS/PATIENT/SCAN"
            )
        positive = positive_class(classes, positive)
        classes, rows = ordered_classes(classes, positive), _rows(scans)
        lacking = set(classes) - {row["label"] for row in rows if row["split"] == "train"}
        if lacking and not findings:
            raise Nas3dError(f"no training scan has the label '{min(lacking)}'")
        fitted = [s.survey for s, row in zip(scans, rows, strict=True) if row["split"] != "test"]
        steps = replace(Preprocessing.fit(fitted, window), series=series)
        numbers = np.array([classes.index(scan.entry.label) for scan in scans])
        shortcuts = {} if findings else audit(scans, numbers, "the label")
        given = list(window) if window else None
        made = Cohort(classes, positive, rows, listing.left_out, steps, shortcuts, synthetic, given)
        for name in findings:
            known = [scan for scan in scans if scan.entry.findings[name] is not None]
            numbers = np.array([scan.entry.findings[name] for scan in known], int)
            made.findings[name] = audit(known, numbers, name)
        cached = progress("caching scans", len(scans), items=scans)
        made.save(
            draft, (steps.to_grid(read_scan(s.entry.source, series), s.survey) for s in cached)
        )
    return {"cohort": str(out), **summary(made)}


def _learnable(scans: Sequence[Checked], sheet: object) -> list[str]:
    """The names of the findings, if there are several."""
    names = list(scans[0].entry.findings) if scans else []
    for name, mark in itertools.product(names, (True, False)):
        count = len({s.entry.patient for s in scans if s.entry.findings[name] is mark})
        if count < _LEAST_WITH_FINDING:
            raise Nas3dError(
                f"{sheet}: {count} usable patients are {'with' if mark else 'without'} '{name}', "
                f"and a finding needs {_LEAST_WITH_FINDING}: leave it out of label_column"
            )
    return names


def _rows(scans: Sequence[Checked]) -> list[Row]:
    entries = [scan.entry for scan in scans]
    studies = identifying([e.patient for e in entries], [scan.header.study for scan in scans])
    return [
        Row(
            source=scan.entry.source,
            patient=scan.entry.patient,
            label=scan.entry.label,
            split=split,
            fold=fold,
            hash=scan.content_hash,
            notes=scan.notes,
            survey=asdict(scan.survey),
            traits=scan.traits,
            study=study,
            findings=scan.entry.findings,
            facts=scan.entry.facts,
        )
        for scan, (split, fold), study in zip(scans, freeze(entries), studies, strict=True)
    ]


def summary(made: Cohort) -> Summary:
    counts = Counter((row["split"], row["label"]) for row in made.scans)
    return {
        "scans": len(made.scans),
        "patients": len({row["patient"] for row in made.scans}),
        "splits": {
            split: {name: counts[split, name] for name in made.classes}
            for split in ("train", "val", "test")
        },
        "positive": made.positive,
        "series": list(made.preprocessing.series),
        "left_out": made.left_out,
        "shortcuts": made.shortcuts,
        "preprocessing": asdict(made.preprocessing),
        "synthetic": made.synthetic,
        "findings": {
            name: sum(bool(row["findings"][name]) for row in made.scans) for name in made.findings
        },
    }


def report_left_out(left_out: Sequence[LeftOut]) -> None:
    for item in left_out[:_NAMED_IN_LOG]:
        named = (
            item["reason"] if item["what"] in item["reason"] else "{what}: {reason}".format(**item)
        )
        log.warning("left out: %s", named)
    if len(left_out) > _NAMED_IN_LOG:
        log.warning("left out: %d more, all listed in the results", len(left_out) - _NAMED_IN_LOG)
