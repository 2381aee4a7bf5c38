"""A CT bundle's figures on labelled scans. Imports no torch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from nas3d.artifacts.cohort import INDEX, Cohort
from nas3d.artifacts.files import seen_test
from nas3d.artifacts.progress import progress
from nas3d.datasets.cohorts import report_left_out
from nas3d.datasets.listing import Entry, Listing
from nas3d.datasets.scan_listing import class_key, list_scans
from nas3d.errors import Nas3dError
from nas3d.runtime.class_metrics import Cases, class_figures
from nas3d.runtime.ct import CtModel


def evaluate_ct(model: CtModel, data: Path, labels: Path | None) -> dict[str, Any]:
    """Patients with any scan that the model was trained or chosen on are left out and counted."""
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

    was_seen = seen_test(model.manifest["seen"])
    scored: dict[str, tuple[Entry, list[float]]] = {}
    met: list[str] = []
    for entry in progress("scoring scans", len(listing.entries), items=listing.entries):
        try:
            found = model(entry.source)
        except (Nas3dError, OSError) as error:
            listing.leave_out(entry.source, error)
            continue
        if was_seen(content := found.scan.content_hash):
            met.append(entry.patient)
        elif content in scored:
            listing.leave_out(entry.source, f"a duplicate of {scored[content][0].source}")
        else:
            scored[content] = entry, list(found.probabilities.values())
    report_left_out(listing.left_out)
    familiar = set(met)
    fresh = [
        (entry, chances) for entry, chances in scored.values() if entry.patient not in familiar
    ]
    if not fresh:
        raise Nas3dError(
            f"{data} has no scan left to score: {len(listing.left_out)} are unusable, and "
            f"{len(met) + len(scored)} are of patients that the model was trained or chosen on"
        )
    cases = Cases.of_scans(
        [classes.index(class_key(entry.label)) for entry, _ in fresh],
        np.array([chances for _, chances in fresh]),
        [entry.patient for entry, _ in fresh],
    )
    return class_figures(cases, model.classes) | {
        "scans": len(fresh),
        "left_out_as_seen": len(met) + len(scored) - len(fresh),
        "left_out": listing.left_out,
        "synthetic": model.manifest["synthetic"],
    }
