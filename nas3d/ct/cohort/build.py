"""`nas3d.cohort`: from raw scans and labels to a cohort that accounts for every file."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TypedDict

import numpy as np

from nas3d.artifacts.files import new_results, protect
from nas3d.artifacts.progress import progress
from nas3d.ct.cohort.checks import Checked, checked_scans
from nas3d.ct.cohort.labels import ordered_classes, positive_class
from nas3d.ct.cohort.listing import LeftOut
from nas3d.ct.cohort.patients import identifying
from nas3d.ct.cohort.sources import list_scans
from nas3d.ct.cohort.splits import freeze, shortcut_auc
from nas3d.ct.cohort.store import FILES, Cohort, Row
from nas3d.ct.preprocessing import Preprocessing
from nas3d.ct.scans.files import read_scan
from nas3d.errors import Nas3dError

SHORTCUT_AUC = 0.75
_NAMED_IN_LOG = 10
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
    synthetic: bool = False,
    overwrite: bool | None = False,
) -> CohortResult:
    """Check, split and cache the scans of `data` in the folder `out`, and return a summary.

    `positive` names the class that sensitivity is about. `series` are words of the descriptions of
    the DICOM series to use, the best first.
    """
    protect([Path(data), Path(labels or data)], [Path(out, name) for name in FILES])
    with new_results(Path(out), FILES, overwrite) as draft:
        listing = list_scans(Path(data), Path(labels) if labels else None)
        scans, series = checked_scans(listing, [series] if isinstance(series, str) else series)
        report_left_out(listing.left_out)
        classes = sorted({scan.entry.label for scan in scans})
        if len(classes) < 2:
            found = f"only those of '{classes[0]}'" if classes else "none"
            raise Nas3dError(
                f"{data} needs usable scans of two classes, and has {found}. "
                "Labels come from a sheet, or from folders such as CLASS/PATIENT/SCAN"
            )
        positive = positive_class(classes, positive)
        classes, rows = ordered_classes(classes, positive), _rows(scans)
        if lacking := set(classes) - {row["label"] for row in rows if row["split"] == "train"}:
            raise Nas3dError(f"no training scan has the label '{min(lacking)}'")
        fitted = [s.survey for s, row in zip(scans, rows, strict=True) if row["split"] != "test"]
        steps = replace(Preprocessing.fit(fitted, window), series=series)
        shortcuts, given = _shortcuts(scans, classes), list(window) if window else None
        made = Cohort(classes, positive, rows, listing.left_out, steps, shortcuts, synthetic, given)
        cached = progress("caching scans", len(scans), items=scans)
        made.save(
            draft, (steps.to_grid(read_scan(s.entry.source, series), s.survey) for s in cached)
        )
    return {"cohort": str(out), **summary(made)}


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
    }


def report_left_out(left_out: Sequence[LeftOut]) -> None:
    for item in left_out[:_NAMED_IN_LOG]:
        named = (
            item["reason"] if item["what"] in item["reason"] else "{what}: {reason}".format(**item)
        )
        log.warning("left out: %s", named)
    if len(left_out) > _NAMED_IN_LOG:
        log.warning("left out: %d more, all listed in the results", len(left_out) - _NAMED_IN_LOG)


def _shortcuts(scans: Sequence[Checked], classes: list[str]) -> dict[str, float | None]:
    labels = np.array([classes.index(scan.entry.label) for scan in scans])
    facts = {}
    for name in dict.fromkeys(["scanner", *(n for scan in scans for n in scan.header.settings)]):
        values = np.array([scan.header.settings.get(name, "") for scan in scans])
        # Whether a value is there at all can tell as much, as with a contrast agent's name.
        common = [value for value, _ in Counter(values.tolist()).most_common(64)]
        facts[name] = np.column_stack([values[:, None] == common, values == ""])
    facts["spacing"] = np.round([scan.survey.spacing for scan in scans], 3)
    facts["slices"] = np.array([scan.survey.shape[:1] for scan in scans])
    facts["object_size"] = np.round([[scan.survey.object_size] for scan in scans], 3)
    patients = [scan.entry.patient for scan in scans]
    aucs = {name: shortcut_auc(values, labels, patients) for name, values in facts.items()}
    for name, auc in aucs.items():
        if auc is not None and auc >= SHORTCUT_AUC:
            log.warning(
                "%s alone predicts the label with AUC %.2f: a model may learn that instead",
                *(name.replace("_", " "), auc),
            )
    return aucs
