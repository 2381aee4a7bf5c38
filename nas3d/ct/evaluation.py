"""A CT bundle's metrics on labelled scans. Imports no torch."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from nas3d.artifacts.progress import progress
from nas3d.artifacts.seen import seen_test
from nas3d.ct.cohort.build import report_left_out
from nas3d.ct.cohort.labels import class_key, positive_class
from nas3d.ct.cohort.listing import Entry, LeftOut, Listing
from nas3d.ct.cohort.patients import merged_patients
from nas3d.ct.cohort.sources import list_scans
from nas3d.ct.cohort.store import INDEX, Cohort
from nas3d.ct.metrics import Cases, ClassMetrics, class_metrics
from nas3d.errors import Nas3dError

if TYPE_CHECKING:
    from nas3d.ct.model import CtModel


class ScansResult(ClassMetrics):
    kind: Literal["scans"]
    scans: int
    left_out_as_seen: int
    left_out: list[LeftOut]
    synthetic: bool


def evaluate_scans(
    model: CtModel, data: Path, labels: Path | None, positive: str | None
) -> ScansResult:
    """Patients with any scan that the model was trained or chosen on are left out and counted."""
    positive = model.positive if positive is None else positive_class(model.classes, positive)
    if (data / INDEX).exists():
        scans = Cohort.load(data).scans
        listing = Listing([Entry(s["source"], s["patient"], s["label"]) for s in scans])
    else:
        listing = list_scans(data, labels)
    classes = [class_key(name) for name in model.classes]
    if unknown := {e.label for e in listing.entries if class_key(e.label) not in classes}:
        known = ", ".join(model.classes)
        raise Nas3dError(
            f"{labels or data} has the label '{min(unknown)}'; the model knows {known}"
        )

    entries, headers, hashes, probabilities = [], [], [], []
    for entry in progress("scoring scans", len(listing.entries), items=listing.entries):
        try:
            found = model(entry.source)
        except (Nas3dError, OSError) as error:
            listing.leave_out(entry.source, error)
            continue
        entries.append(entry)
        headers.append(found.scan.header)
        hashes.append(found.scan.content_hash)
        probabilities.append(list(found.probabilities.values()))
    patients = merged_patients([entry.patient for entry in entries], headers, hashes)
    was_seen = seen_test(model.manifest["seen"])
    clues = zip(patients, hashes, headers, strict=True)
    familiar = {who for who, content, h in clues if was_seen(content) or was_seen(h.study)}
    fresh: dict[str, int] = {}
    for index in (index for index, who in enumerate(patients) if who not in familiar):
        if (first := fresh.setdefault(hashes[index], index)) != index:
            listing.leave_out(entries[index].source, f"a duplicate of {entries[first].source}")
    report_left_out(listing.left_out)
    seen = sum(who in familiar for who in patients)
    if not fresh:
        raise Nas3dError(
            f"{data} has no scan left to score: {len(listing.left_out)} are unusable, and "
            f"{seen} are of patients that the model was trained or chosen on"
        )
    cases = Cases.of_scans(
        [classes.index(class_key(entries[index].label)) for index in fresh.values()],
        np.array(probabilities)[list(fresh.values())],
        [patients[index] for index in fresh.values()],
        model.calibration.thresholds,
    )
    return {
        "kind": "scans",
        **class_metrics(cases, model.classes, positive),
        "scans": len(fresh),
        "left_out_as_seen": seen,
        "left_out": listing.left_out,
        "synthetic": model.synthetic,
    }
