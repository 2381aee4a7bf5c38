"""`nas3d.cohort`: from raw scans and labels to a cohort that accounts for every file."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nas3d.artifacts.cohort import FILES, Cohort
from nas3d.artifacts.files import new_results
from nas3d.artifacts.progress import progress
from nas3d.datasets.listing import Entry, Listing
from nas3d.datasets.scan_listing import list_scans, ordered_classes
from nas3d.datasets.splits import check_given_splits, freeze, shortcut_auc
from nas3d.errors import Nas3dError
from nas3d.runtime.preprocessing import Preprocessing, Survey, check_kind, commonest_kind
from nas3d.runtime.scan_files import read_scan

SHORTCUT_AUC = 0.75
_NAMED_IN_LOG = 10
log = logging.getLogger("nas3d")


@dataclass(frozen=True)
class _Checked:
    entry: Entry
    survey: Survey
    content_hash: str
    scanner: str
    notes: list[str]


def cohort(
    data: str | Path,
    out: str | Path,
    labels: str | Path | None = None,
    *,
    window: Sequence[float] | None = None,
    synthetic: bool = False,
    overwrite: bool | None = False,
) -> dict[str, Any]:
    """Check, split and cache the scans of `data` in the folder `out`, and return a summary."""
    with new_results(Path(out), FILES, overwrite) as draft:
        listing = list_scans(Path(data), Path(labels) if labels else None)
        check_given_splits(listing.entries)
        scans = _without_duplicates(_readable(listing), listing)
        report_left_out(listing.left_out)
        classes = ordered_classes({scan.entry.label for scan in scans})
        if len(classes) < 2:
            found = f"only those of '{classes[0]}'" if classes else "none"
            raise Nas3dError(
                f"{data} needs usable scans of two classes, and has {found}. "
                "Labels come from a sheet, or from folders such as CLASS/PATIENT/SCAN"
            )
        rows = [
            asdict(scan.entry)
            | {"split": split, "fold": fold, "hash": scan.content_hash, "notes": scan.notes}
            | {"scanner": scan.scanner, "spacing": scan.survey.spacing}
            | {"slices": scan.survey.shape[0], "object_size": scan.survey.object_size}
            for scan, (split, fold) in zip(scans, freeze([s.entry for s in scans]), strict=True)
        ]
        if lacking := set(classes) - {row["label"] for row in rows if row["split"] == "train"}:
            raise Nas3dError(f"no training scan has the label '{min(lacking)}'")
        fitted = [s.survey for s, row in zip(scans, rows, strict=True) if row["split"] != "test"]
        preprocessing = Preprocessing.fit(fitted, window)
        made = Cohort(
            classes,
            rows,
            listing.left_out,
            asdict(preprocessing),
            _shortcuts(rows, classes),
            synthetic,
        )
        cached = progress("caching scans", len(scans), items=scans)
        made.save(
            draft, (preprocessing.to_grid(read_scan(s.entry.source), s.survey) for s in cached)
        )
    return {"cohort": str(out)} | summary(made)


def summary(made: Cohort) -> dict[str, Any]:
    counts = Counter((row["split"], row["label"]) for row in made.scans)
    return {
        "scans": len(made.scans),
        "patients": len({row["patient"] for row in made.scans}),
        "splits": {
            split: {name: counts[split, name] for name in made.classes}
            for split in ("train", "val", "test")
        },
        "left_out": made.left_out,
        "shortcuts": made.shortcuts,
        "preprocessing": made.preprocessing,
        "synthetic": made.synthetic,
    }


def report_left_out(left_out: Sequence[dict[str, str]]) -> None:
    for item in left_out[:_NAMED_IN_LOG]:
        named = (
            item["reason"] if item["what"] in item["reason"] else "{what}: {reason}".format(**item)
        )
        log.warning("left out: %s", named)
    if len(left_out) > _NAMED_IN_LOG:
        log.warning("left out: %d more, all listed in the results", len(left_out) - _NAMED_IN_LOG)


def _readable(listing: Listing) -> list[_Checked]:
    scans = []
    for entry in progress("checking scans", len(listing.entries), items=listing.entries):
        try:
            scan = read_scan(entry.source)
            scans.append(
                _Checked(entry, Survey.of(scan), scan.content_hash, scan.scanner, scan.notes)
            )
        except (Nas3dError, OSError) as error:
            listing.leave_out(entry.source, error)
    alike = []
    kind = commonest_kind([scan.survey for scan in scans]) if scans else ""
    for checked in scans:
        try:
            check_kind(checked.survey, kind, checked.entry.source)
            alike.append(checked)
        except Nas3dError as error:
            listing.leave_out(checked.entry.source, error)
    return alike


def _without_duplicates(scans: list[_Checked], listing: Listing) -> list[_Checked]:
    """Keep one copy of a scan, or none if their labels differ. Its patients are one."""
    copies: dict[str, list[_Checked]] = {}
    for scan in scans:
        copies.setdefault(scan.content_hash, []).append(scan)
    kept, same_as = [], dict[str, str]()

    def person(patient: str) -> str:
        while patient in same_as:
            patient = same_as[patient]
        return patient

    for group in copies.values():
        first, *rest = sorted(group, key=lambda scan: scan.entry.split == "test")
        clash = [s for s in rest if s.entry.label != first.entry.label and s.entry.split != "test"]
        if clash:
            listing.leave_out(
                first.entry.source, f"its copy {clash[0].entry.source} has another label"
            )
        else:
            kept.append(first)
        for scan in rest:
            listing.leave_out(scan.entry.source, f"a duplicate of {first.entry.source}")
            if person(scan.entry.patient) != person(first.entry.patient):
                same_as[person(scan.entry.patient)] = person(first.entry.patient)
    kept = [replace(s, entry=replace(s.entry, patient=person(s.entry.patient))) for s in kept]
    check_given_splits([scan.entry for scan in kept])
    return kept


def _shortcuts(rows: list[dict[str, Any]], classes: list[str]) -> dict[str, float | None]:
    labels = np.array([classes.index(row["label"]) for row in rows])
    scanners = np.array([row["scanner"] for row in rows])
    facts = {"scanner": scanners[:, None] == np.unique(scanners)}
    for name in ("spacing", "slices", "object_size"):
        facts[name] = np.array([row[name] for row in rows]).reshape(len(rows), -1).round(3)
    patients = [row["patient"] for row in rows]
    aucs = {name: shortcut_auc(values, labels, patients) for name, values in facts.items()}
    for name, auc in aucs.items():
        if auc is not None and auc >= SHORTCUT_AUC:
            log.warning(
                "%s alone predicts the label with AUC %.2f: a model may learn that instead",
                *(name.replace("_", " "), auc),
            )
    return aucs
