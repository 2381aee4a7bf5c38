"""Gives a new CT run its own copy of the cohort, at the size that its time allows."""

from __future__ import annotations

import hashlib
import logging
import math
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from nas3d.artifacts.files import checksum
from nas3d.artifacts.progress import progress
from nas3d.artifacts.seen import checksums
from nas3d.ct.cohort.build import cohort
from nas3d.ct.cohort.label_sheet import Columns
from nas3d.ct.cohort.labels import positive_class
from nas3d.ct.cohort.sources import list_scans
from nas3d.ct.cohort.splits import FOLDS
from nas3d.ct.cohort.store import INDEX, Cohort
from nas3d.ct.data import CtOptions, fold_folder
from nas3d.ct.lesions import store_marks
from nas3d.ct.preprocessing import Preprocessing, Survey, grid_for
from nas3d.ct.scans.files import read_scan, scan_files
from nas3d.ct.scans.phantoms import write_phantoms
from nas3d.errors import Nas3dError

_SMALL_COHORT = 50  # patients in the rarest class: below this, one test set says too little
_VOXELS_IN_A_MINUTE = 8000
_GPU_FACTOR = 16
log = logging.getLogger("nas3d")


def fold_count(made: Cohort, options: CtOptions) -> int:
    if made.scans[0]["fold"] is None:
        if options.k_fold is True:
            raise Nas3dError("k_fold=yes needs a cohort without its own split column")
        return 1
    rarest = min(
        len({s["patient"] for s in target.scans if s["label"] == name})
        for target in made.targets()
        for name in target.classes
    )
    wanted = rarest < _SMALL_COHORT if options.k_fold == "auto" else options.k_fold
    return FOLDS if wanted else 1


def affordable_voxels(minutes: float, gpu: bool) -> float:
    """Of a network that sees whole volumes, and has so many `minutes`."""
    return _VOXELS_IN_A_MINUTE * math.sqrt(minutes) * (_GPU_FACTOR if gpu else 1)


def prepare_cohort(
    folder: Path, data: Path | None, options: CtOptions, seed: int, voxels: Callable[[int], float]
) -> None:
    """`data` is a cohort or raw scans. Without it, phantoms are made, with lesions that are small
    if the voxels are not limited.

    `voxels` gives the most that the networks' input may have, for a number of folds.
    """
    if len(options.operating_point) > 1:
        raise Nas3dError("one threshold cannot fix both sensitivity and specificity: set one")
    folder.mkdir()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        source, keys = Path(scratch, "cohort"), _cohort_keys(options)
        if data is None:
            write_phantoms(
                Path(scratch, "phantoms"), options.phantoms, seed, small=math.isinf(voxels(1))
            )
            cohort(Path(scratch, "phantoms"), source, synthetic=True, **keys)
        elif not (data / INDEX).exists():
            cohort(data, source, options.labels, **keys)
        elif options.labels or options.window or options.series or options.columns != Columns():
            raise Nas3dError(
                f"{data} is a cohort, whose labels, window and series are already fixed"
            )
        else:
            source = data
        made = Cohort.load(source)
        if options.positive:
            made = replace(made, positive=positive_class(made.classes, options.positive))
        fitted, folds = made.preprocessing, fold_count(made, options)
        if options.operating_point and not made.positive:
            raise Nas3dError(
                f"{next(iter(options.operating_point))} needs two classes, and a positive one "
                f"among {', '.join(made.classes)}: name it with `positive`"
            )
        if options.lesions:
            store_marks(folder, Path(options.lesions), made)

        def sized(steps: Preprocessing) -> Preprocessing:
            if fitted.size != fitted.grid:  # another run's cohort
                return replace(steps, size=fitted.size)
            finest, size = np.divide(steps.field, steps.grid), steps.grid
            if voxels(folds) < math.prod(size):
                size = grid_for(steps.field, finest, voxels(folds))
            return replace(steps, size=list(options.volume or size))

        steps = sized(fitted)
        if options.volume and list(options.volume) != steps.size:
            raise Nas3dError(f"{data} is a run's cohort, whose volume is fixed at {fitted.size}")
        stored = made
        if data is None:  # their files do not outlive this block
            stored = replace(
                made, scans=[s | {"source": Path(s["source"]).name} for s in made.scans]
            )
        volumes = (made.volumes(source, [index])[0] for index in range(len(made.scans)))
        if fitted.size == fitted.grid:
            volumes = (steps.from_grid(volume) for volume in volumes)
        replace(stored, preprocessing=steps).save(folder, volumes)
        if folds > 1:
            _prepare_folds(folder, Path(scratch), source, made, stored, sized)


def _cohort_keys(options: CtOptions) -> Mapping[str, Any]:
    keys = {"window": options.window, "positive": options.positive, "series": options.series}
    return keys | asdict(options.columns)


def _prepare_folds(
    folder: Path,
    scratch: Path,
    source: Path,
    made: Cohort,
    stored: Cohort,
    sized: Callable[[Preprocessing], Preprocessing],
) -> None:
    """Fit each later fold its own window and field: the cohort's saw the scans that it tests."""
    others: Sequence[int] = range(1, FOLDS)
    if any(fold_folder(source, fold).exists() for fold in others):
        for fold in (fold for fold in others if fold_folder(source, fold).exists()):
            shutil.copytree(fold_folder(source, fold), fold_folder(folder, fold))
        return
    surveys, own = [Survey(**row["survey"]) for row in made.scans if "survey" in row], {}
    first = made.preprocessing
    for fold in others if surveys else ():
        kept = [s for s, row in zip(surveys, made.scans, strict=True) if row["fold"] != fold]
        steps = Preprocessing.fit(kept, made.given_window)
        steps = sized(replace(steps, series=first.series, whole_slices=first.whole_slices))
        if steps != sized(first):
            own[fold] = steps
    if surveys and not own:
        return
    if not (surveys and all(scan_files(row["source"]) for row in made.scans)):
        log.warning(
            "all folds share the first one's window and field, as %s has only its cached volumes: "
            "for each fold's own, search on the scans themselves",
            source,
        )
        return
    others, fits = list(own), list(own.values())
    volumes = [
        np.memmap(scratch / f"{fold}.f16", "<f2", "w+", shape=(len(surveys), *steps.size))
        for fold, steps in zip(others, fits, strict=True)
    ]
    for index, row in enumerate(progress("caching folds", len(surveys), items=made.scans)):
        scan = read_scan(row["source"], first.series)
        if scan.content_hash != row["hash"]:
            raise Nas3dError(f"{row['source']} has changed since {source} was made: make it again")
        for steps, cached in zip(fits, volumes, strict=True):
            cached[index] = steps.from_grid(steps.to_grid(scan, surveys[index]))
    for fold, steps, cached in zip(others, fits, volumes, strict=True):
        fold_folder(folder, fold).mkdir()
        replace(stored, preprocessing=steps).save(fold_folder(folder, fold), cached)


def data_digests(data: Path | None, options: CtOptions) -> tuple[str, str]:
    """Of a data set's names and labels, and of the content of its scans."""
    marks = checksum(Path(options.lesions)) if options.lesions else ""
    if data is None:
        return "phantoms", marks
    if (data / INDEX).exists():
        return checksum(data / INDEX), marks
    labels = Path(options.labels) if options.labels else None
    entries = list_scans(data, labels, options.columns).entries
    rows = sorted((Path(e.source).name, e.patient, e.label, e.split) for e in entries)
    files = [scan_files(entry.source) for entry in entries]
    unique = list(dict.fromkeys(file for own in files for file in own))
    digests = dict(zip(unique, checksums(unique), strict=True))
    contents = sorted(
        (e.patient, e.label, sorted(digests[file] for file in own), *map(str, e.findings.values()))
        for e, own in zip(entries, files, strict=True)
    )
    names, content = (hashlib.sha256(ascii(x).encode()).hexdigest() for x in (rows, contents))
    return names, content + marks
