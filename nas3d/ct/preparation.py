"""Gives a new CT run its own copy of the cohort, at the size that its time allows."""

from __future__ import annotations

import hashlib
import logging
import math
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nas3d.artifacts.files import checksum
from nas3d.artifacts.progress import progress
from nas3d.artifacts.seen import checksums
from nas3d.ct.cohort.build import cohort
from nas3d.ct.cohort.labels import positive_class
from nas3d.ct.cohort.sources import list_scans
from nas3d.ct.cohort.splits import FOLDS
from nas3d.ct.cohort.store import INDEX, Cohort
from nas3d.ct.data import CtOptions, fold_folder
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
    rarest = min(len({s["patient"] for s in made.scans if s["label"] == c}) for c in made.classes)
    wanted = rarest < _SMALL_COHORT if options.k_fold == "auto" else options.k_fold
    return FOLDS if wanted else 1


def prepare_cohort(
    folder: Path, data: Path | None, options: CtOptions, seed: int, minutes: float, gpu: bool
) -> None:
    """`data` is a cohort or raw scans. Without it, phantoms are made."""
    folder.mkdir()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        source, keys = Path(scratch, "cohort"), _cohort_keys(options)
        if data is None:
            write_phantoms(Path(scratch, "phantoms"), options.phantoms, seed)
            cohort(Path(scratch, "phantoms"), source, synthetic=True, **keys)
        elif not (data / INDEX).exists():
            cohort(data, source, options.labels, **keys)
        elif options.labels or options.window or options.series:
            raise Nas3dError(
                f"{data} is a cohort, whose labels, window and series are already fixed"
            )
        else:
            source = data
        made = Cohort.load(source)
        if options.positive:
            made = replace(made, positive=positive_class(made.classes, options.positive))
        fitted, folds = made.preprocessing, fold_count(made, options)
        voxels = _VOXELS_IN_A_MINUTE * math.sqrt(minutes / folds) * (_GPU_FACTOR if gpu else 1)

        def sized(steps: Preprocessing) -> Preprocessing:
            if fitted.size != fitted.grid:  # another run's cohort
                return replace(steps, size=fitted.size)
            finest = np.divide(steps.field, steps.grid)
            return replace(
                steps, size=list(options.volume or grid_for(steps.field, finest, voxels))
            )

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
    return {"window": options.window, "positive": options.positive, "series": options.series}


def _prepare_folds(
    folder: Path,
    scratch: Path,
    source: Path,
    made: Cohort,
    stored: Cohort,
    sized: Callable[[Preprocessing], Preprocessing],
) -> None:
    """Fit each later fold its own window and field: the cohort's saw the scans that it tests."""
    others = range(1, FOLDS)
    if all(fold_folder(source, fold).exists() for fold in others):
        for fold in others:
            shutil.copytree(fold_folder(source, fold), fold_folder(folder, fold))
        return
    if not all("survey" in row and scan_files(row["source"]) for row in made.scans):
        log.warning(
            "all folds share the first one's window and field, as %s has only its cached volumes: "
            "for each fold's own, search on the scans themselves",
            source,
        )
        return
    surveys, fits = [Survey(**row["survey"]) for row in made.scans], []
    for fold in others:
        kept = [s for s, row in zip(surveys, made.scans, strict=True) if row["fold"] != fold]
        steps = Preprocessing.fit(kept, made.given_window)
        fits.append(sized(replace(steps, series=made.preprocessing.series)))
    volumes = [
        np.memmap(scratch / f"{fold}.f16", "<f2", "w+", shape=(len(surveys), *steps.size))
        for fold, steps in zip(others, fits, strict=True)
    ]
    for index, row in enumerate(progress("caching folds", len(surveys), items=made.scans)):
        scan = read_scan(row["source"], made.preprocessing.series)
        if scan.content_hash != row["hash"]:
            raise Nas3dError(f"{row['source']} has changed since {source} was made: make it again")
        for steps, own in zip(fits, volumes, strict=True):
            own[index] = steps.from_grid(steps.to_grid(scan, surveys[index]))
    for fold, steps, own in zip(others, fits, volumes, strict=True):
        fold_folder(folder, fold).mkdir()
        replace(stored, preprocessing=steps).save(fold_folder(folder, fold), own)


def data_digests(data: Path | None, options: CtOptions) -> tuple[str, str]:
    """Of a data set's names and labels, and of the content of its scans."""
    if data is None:
        return "phantoms", ""
    if (data / INDEX).exists():
        return checksum(data / INDEX), ""
    entries = list_scans(data, Path(options.labels) if options.labels else None).entries
    rows = sorted((Path(e.source).name, e.patient, e.label, e.split) for e in entries)
    files = [scan_files(entry.source) for entry in entries]
    unique = list(dict.fromkeys(file for own in files for file in own))
    digests = dict(zip(unique, checksums(unique), strict=True))
    contents = sorted(
        (entry.patient, entry.label, sorted(digests[file] for file in own))
        for entry, own in zip(entries, files, strict=True)
    )
    names, content = (hashlib.sha256(ascii(x).encode()).hexdigest() for x in (rows, contents))
    return names, content
