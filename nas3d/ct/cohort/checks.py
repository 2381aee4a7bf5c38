"""Reads every listed scan, and keeps those that belong together."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nas3d.artifacts.progress import progress
from nas3d.ct.cohort.listing import Entry, Listing
from nas3d.ct.cohort.patients import merged_patients
from nas3d.ct.cohort.splits import FOLDS, check_given_splits
from nas3d.ct.likeness import traits_of
from nas3d.ct.preprocessing import Survey, check_kind
from nas3d.ct.scans.files import read_scan
from nas3d.ct.scans.scan import Header
from nas3d.errors import Nas3dError

log = logging.getLogger("nas3d")


@dataclass(frozen=True)
class Checked:
    entry: Entry
    survey: Survey
    traits: dict[str, float]
    content_hash: str
    is_mask: bool
    header: Header
    notes: list[str]


def checked_scans(listing: Listing, series: Sequence[str]) -> tuple[list[Checked], list[str]]:
    """The usable scans, and the kind of series that they are. The rest go to `listing.left_out`."""
    check_given_splits(listing.entries)
    scans = _read(listing.entries, listing, series)
    if not series and (series := _usual_series(scans)):
        log.warning("the studies hold several series, and '%s' is used; `series` chooses", *series)
        others = [scan for scan in scans if scan.header.series not in ("", *series)]
        scans = [scan for scan in scans if scan.header.series in ("", *series)]
        scans += _read([scan.entry for scan in others], listing, series)
        order = {entry: place for place, entry in enumerate(listing.entries)}
        scans.sort(key=lambda scan: order[scan.entry])
    scans = _alike(_without_masks(_of_one_series(scans, listing), listing), listing)
    return _without_duplicates(scans, listing), list(series)


def _read(entries: Sequence[Entry], listing: Listing, series: Sequence[str]) -> list[Checked]:
    scans = []
    for entry in progress("checking scans", len(entries), items=entries):
        try:
            scan = read_scan(entry.source, series)
        except (Nas3dError, OSError) as error:
            listing.leave_out(entry.source, error)
            continue
        survey = Survey.of(scan)
        facts = (
            traits_of(scan, survey),
            scan.content_hash,
            scan.is_mask and ".npz#" not in entry.source,
        )
        scans.append(Checked(entry, survey, *facts, scan.header, scan.notes))
    return scans


def _usual_series(scans: Sequence[Checked]) -> list[str]:
    """If studies offer a choice, the kind that most patients have. A rare one may be a name."""
    offered = {
        k for s in scans if len(set(s.header.rival_series)) > 1 for k in s.header.rival_series
    }
    patients = defaultdict(set)
    for scan in scans:
        for kind in offered.intersection(scan.header.rival_series):
            patients[kind].add(scan.entry.patient)
    chosen = Counter(scan.header.series for scan in scans)
    kinds = sorted(patients, key=lambda kind: (-len(patients[kind]), -chosen[kind], kind))
    return [kind for kind in kinds[:1] if len(patients[kind]) >= FOLDS]


def _of_one_series(scans: list[Checked], listing: Listing) -> list[Checked]:
    """Less the studies that have only a kind of series which the other studies pass over."""
    choosing = [scan.header for scan in scans if len(set(scan.header.rival_series)) > 1]
    passed_over = {k for h in choosing for k in h.rival_series} - {h.series for h in choosing}
    if len(choosing) < FOLDS:
        return scans
    for scan in (scan for scan in scans if scan.header.series in passed_over):
        listing.leave_out(scan.entry.source, f"it has only the series '{scan.header.series}'")
    return [scan for scan in scans if scan.header.series not in passed_over]


def _without_masks(scans: list[Checked], listing: Listing) -> list[Checked]:
    """A cohort of nothing but masks is one of shapes, and stays."""
    if all(scan.is_mask for scan in scans):
        return scans
    for scan in (scan for scan in scans if scan.is_mask):
        listing.leave_out(scan.entry.source, "a mask: it holds a few labels, not an image")
    return [scan for scan in scans if not scan.is_mask]


def _alike(scans: list[Checked], listing: Listing) -> list[Checked]:
    """Those with the kind of values that most patients have: HU, if that is a tie."""
    patients = Counter(kind for kind, _ in {(s.survey.kind, s.entry.patient) for s in scans})
    kind = max(patients, key=lambda kind: (patients[kind], kind == "HU", kind), default="")
    alike = []
    for scan in scans:
        try:
            check_kind(scan.survey, kind, scan.entry.source)
            alike.append(scan)
        except Nas3dError as error:
            listing.leave_out(scan.entry.source, error)
    return alike


def _without_duplicates(scans: list[Checked], listing: Listing) -> list[Checked]:
    """Keep one copy of a scan, or none if their labels differ, under one name for its patient."""
    names = [scan.entry.patient for scan in scans]
    patients = merged_patients(names, [s.header for s in scans], [s.content_hash for s in scans])
    copies = defaultdict(list)
    for scan, patient in zip(scans, patients, strict=True):
        if patient != scan.entry.patient:
            scan.notes.append(f"listed as {scan.entry.patient}, but of the patient {patient}")
        copies[scan.content_hash].append(replace(scan, entry=replace(scan.entry, patient=patient)))
    kept = []
    for group in copies.values():
        first, *rest = sorted(group, key=lambda scan: scan.entry.split == "test")
        said = first.entry.label, first.entry.findings
        clash = [
            s for s in rest if (s.entry.label, s.entry.findings) != said and s.entry.split != "test"
        ]
        if clash:
            reason = f"its copy {clash[0].entry.source} has another label"
            listing.leave_out(first.entry.source, reason)
        else:
            kept.append(first)
        for scan in rest:
            listing.leave_out(scan.entry.source, f"a duplicate of {first.entry.source}")
    check_given_splits([scan.entry for scan in kept])
    return kept
