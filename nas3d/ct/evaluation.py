"""A CT bundle's metrics on labelled scans. Imports no torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, TypedDict, cast

import numpy as np

from nas3d.artifacts.files import check_free, new_results, protect, write_atomically, write_json
from nas3d.artifacts.progress import progress
from nas3d.artifacts.seen import seen_test
from nas3d.ct.cam.maps import faithful_map, on_scan, peak_of
from nas3d.ct.cohort.build import report_left_out
from nas3d.ct.cohort.label_sheet import Columns, column_key
from nas3d.ct.cohort.labels import class_key, positive_class
from nas3d.ct.cohort.listing import Entry, LeftOut, Listing
from nas3d.ct.cohort.patients import merged_patients
from nas3d.ct.cohort.shortcuts import audit
from nas3d.ct.cohort.sources import list_scans
from nas3d.ct.cohort.splits import FOLDS
from nas3d.ct.cohort.store import INDEX, Cohort
from nas3d.ct.heads import Head
from nas3d.ct.intervals import clopper_pearson
from nas3d.ct.lesions import LesionSheet, Mark
from nas3d.ct.preprocessing import Survey
from nas3d.ct.scans.scan import Header
from nas3d.ct.scored import Scored, StudyMetrics, baseline_probabilities
from nas3d.ct.sheets import write_sheet
from nas3d.errors import Nas3dError

if TYPE_CHECKING:
    from nas3d.ct.model import CtModel, Diagnosis

FILES = ("predictions.csv", "report.html", "evaluation.json")


@dataclass(frozen=True)
class Request:
    """The options of `nas3d.evaluate` that are CT's."""

    labels: str | Path | None = None
    positive: str | None = None
    patient_column: str | None = None
    path_column: str | None = None
    label_column: str | Sequence[str] | None = None
    label_map: Mapping[str, str] | None = None
    lesions: str | Path | None = None
    out: str | Path | None = None
    overwrite: bool | None = None


class MapScore(TypedDict):
    """Of the marked scans, in how many the map's peak is at a lesion."""

    scans: int
    peak_at_lesion: float
    peak_at_lesion_ci: list[float]


class LabelMetrics(StudyMetrics, total=False):
    maps: MapScore
    shortcuts: dict[str, float | None]


class ScansResult(LabelMetrics, total=False):
    """Of several `findings`, each has its own metrics, and the result has none."""

    kind: Literal["scans"]
    scans: int
    left_out_as_seen: int
    left_out: list[LeftOut]
    synthetic: bool
    findings: dict[str, LabelMetrics]
    out: str


class _Read(NamedTuple):
    entry: Entry
    header: Header
    survey: Survey
    content_hash: str
    labels: list[int | None]
    """With the rest, one for each of the model's heads."""
    probabilities: list[np.ndarray]
    hits: list[bool | None]


def evaluate_scans(model: CtModel, data: Path, request: Request) -> ScansResult:
    """Patients with any scan that the model was trained or chosen on are left out and counted."""
    positives = [head.positive for head in model.heads]
    if request.positive is not None:
        positives = [positive_class(model.classes, request.positive)]
        if model.has_findings:
            raise Nas3dError("positive is for one label column: each finding is its own")
    if request.out:
        inputs = [Path(path) for path in (data, request.labels, request.lesions) if path]
        protect(inputs, [Path(request.out, name) for name in FILES])
        check_free(Path(request.out), FILES, bool(request.overwrite))
    listing = _listing(model, data, request)
    scans, patients, seen = _unseen(model, _read(model, listing, data, request), listing)
    report_left_out(listing.left_out)
    if not scans:
        raise Nas3dError(
            f"{data} has no scan left to score: {len(listing.left_out)} are unusable, and "
            f"{seen} are of patients that the model was trained or chosen on"
        )
    studies = [_scored(scans, patients, n, model.heads[n], x) for n, x in enumerate(positives)]
    metrics = [_metrics(study, scans, n) for n, study in enumerate(studies)]
    own = {"findings": dict(zip(model.classes, metrics, strict=False))}
    common = {"scans": len(scans), "left_out_as_seen": seen, "synthetic": model.synthetic}
    found = {"kind": "scans", **(own if model.has_findings else metrics[0]), **common}
    if request.out:
        from nas3d.ct.reports.external import external_page

        with new_results(Path(request.out), FILES, bool(request.overwrite)) as draft:
            write_sheet(draft / FILES[0], _patient_rows(model, studies))
            page = external_page(model, studies, metrics, seen, len(listing.left_out))
            write_atomically(draft / FILES[1], page.encode())
            write_json(draft / FILES[2], found | {"left_out": len(listing.left_out)})
        found["out"] = str(request.out)
    return cast(ScansResult, found | {"left_out": listing.left_out})


def _listing(model: CtModel, data: Path, request: Request) -> Listing:
    if (data / INDEX).exists():
        return Listing(
            [
                Entry(
                    s["source"],
                    s["patient"],
                    s["label"],
                    "",
                    s.get("findings", {}),
                    s.get("facts", {}),
                )
                for s in Cohort.load(data).scans
            ]
        )
    named, spellings = request.label_column, request.label_map or {}
    if model.has_findings and not named:
        own = {column_key(new): old for old, new in spellings.items()}
        named = [own.get(column_key(name), name) for name in model.classes]
    columns = Columns.of(request.patient_column, request.path_column, named, spellings)
    return list_scans(data, Path(request.labels) if request.labels else None, columns)


def _labels(model: CtModel, entry: Entry, sheet: object) -> list[int | None]:
    if model.has_findings:
        marks = {column_key(name): mark for name, mark in entry.findings.items()}
        if lacking := [name for name in model.classes if column_key(name) not in marks]:
            raise Nas3dError(f"{sheet} has no column for the finding '{lacking[0]}'")
        return [
            None if (x := marks[column_key(name)]) is None else int(x) for name in model.classes
        ]
    classes = list(map(class_key, model.classes))
    if class_key(entry.label) not in classes:
        raise Nas3dError(
            f"{sheet} has the label '{entry.label}'; the model knows {', '.join(model.classes)}. "
            "label_map (--label-map OLD=NEW) says which it is"
        )
    return [classes.index(class_key(entry.label))]


def _read(model: CtModel, listing: Listing, data: Path, request: Request) -> list[_Read]:
    entries, scans, lesions = listing.entries, [], None
    labels = [_labels(model, entry, request.labels or data) for entry in entries]
    if request.lesions:
        owners, findings = [(e.source, e.patient) for e in entries], model.classes
        lesions = LesionSheet(Path(request.lesions), owners, findings * model.has_findings)
    for index, entry in enumerate(progress("scoring scans", len(entries), items=entries)):
        try:
            found = model(entry.source)
        except (Nas3dError, OSError) as error:
            listing.leave_out(entry.source, error)
            continue
        marks, truths = lesions.marks(index, found.scan) if lesions else [], labels[index]
        hits = [_hit(model, found, *own, marks) for own in zip(model.heads, truths, strict=True)]
        facts = found.scan.header, found.survey, found.scan.content_hash, truths
        scans.append(_Read(entry, *facts, list(map(found.of, model.heads)), hits))
    return scans


def _hit(
    model: CtModel, found: Diagnosis, head: Head, label: int | None, marks: Sequence[Mark]
) -> bool | None:
    """Whether the peak of the true class's map is at one of its marked lesions, if it has any."""
    marks = [mark for mark in marks if mark.shows(head.positive)]
    if not marks or label is None or head.positive not in (None, head.classes[label]):
        return None
    peak = peak_of(on_scan(model, found, faithful_map(model, found, head.classes[label])))
    return peak is not None and any(mark.holds(peak, found.scan.spacing) for mark in marks)


def _unseen(
    model: CtModel, scans: list[_Read], listing: Listing
) -> tuple[list[_Read], list[str], int]:
    """The scans of new patients, once each; their patients; and how many others there were."""
    headers, hashes = [scan.header for scan in scans], [scan.content_hash for scan in scans]
    patients = merged_patients([scan.entry.patient for scan in scans], headers, hashes)
    was_seen = seen_test(model.manifest["seen"])
    clues = zip(patients, hashes, headers, strict=True)
    familiar = {who for who, content, h in clues if was_seen(content) or was_seen(h.study)}
    fresh: dict[str, int] = {}
    for index in (index for index, who in enumerate(patients) if who not in familiar):
        if (first := fresh.setdefault(hashes[index], index)) != index:
            original = scans[first].entry.source
            listing.leave_out(scans[index].entry.source, f"a duplicate of {original}")
    seen = sum(who in familiar for who in patients)
    return [scans[n] for n in fresh.values()], [patients[n] for n in fresh.values()], seen


def _scored(
    scans: list[_Read], patients: list[str], number: int, head: Head, positive: str | None
) -> Scored:
    known = [index for index, scan in enumerate(scans) if scan.labels[number] is not None]
    if not known:
        raise Nas3dError(f"no scan to score has a label for '{head.positive}'")
    labels, names = np.array([scans[n].labels[number] for n in known]), np.array(patients)[known]
    probabilities = np.array([scans[n].probabilities[number] for n in known])
    facts, thresholds = [scans[n].entry.facts for n in known], head.calibration.thresholds
    dealt = {name: n % FOLDS for n, name in enumerate(dict.fromkeys(names[np.argsort(labels)]))}
    folds = np.array([dealt[name] for name in names])
    baseline = baseline_probabilities(facts, labels, folds, len(head.classes))
    limits = np.tile(thresholds, (len(known), 1))
    return Scored(head.classes, positive, labels, names, probabilities, limits, facts, baseline)


def _metrics(study: Scored, scans: Sequence[_Read], number: int) -> LabelMetrics:
    known = [scan for scan in scans if scan.labels[number] is not None]
    shortcuts = audit(known, study.labels, study.positive or "the label")
    metrics = LabelMetrics(**study.metrics(), shortcuts=shortcuts)
    if marked := [hit for scan in scans if (hit := scan.hits[number]) is not None]:
        share = sum(marked) / len(marked)
        ends = [round(end, 4) for end in clopper_pearson(share, len(marked))]
        metrics["maps"] = MapScore(
            scans=len(marked), peak_at_lesion=round(share, 4), peak_at_lesion_ci=ends
        )
    return metrics


def _patient_rows(model: CtModel, studies: Sequence[Scored]) -> list[dict[str, object]]:
    """One for each case that the metrics count, and each finding."""
    rows = []
    for study in studies:
        cases, names = study.cases, list(dict.fromkeys(study.patients.tolist()))
        for index, patient in enumerate(cases.patients):
            own = dict(zip(study.classes, cases.probabilities[index].round(6), strict=True))
            row: dict[str, object] = {"patient": names[patient]}
            row |= {"finding": study.positive} if model.has_findings else {}
            row["label"] = study.classes[cases.labels[index]]
            row["prediction"] = study.classes[cases.called[index]]
            if model.has_findings:
                rows.append(row | {"p": own[study.classes[1]]})
            else:
                rows.append(row | {f"p_{name}": p for name, p in own.items()})
    return rows
