"""Gives a new CT run its own copy of the cohort, at the size that its time allows."""

from __future__ import annotations

import hashlib
import math
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from nas3d.artifacts.cohort import INDEX, Cohort
from nas3d.artifacts.files import checksum
from nas3d.datasets.cohorts import cohort
from nas3d.datasets.phantoms import write_phantoms
from nas3d.datasets.scan_listing import list_scans
from nas3d.datasets.splits import FOLDS
from nas3d.errors import Nas3dError
from nas3d.runtime.preprocessing import Preprocessing, grid_for
from nas3d.tasks.ct_data import CtOptions

_SMALL_COHORT = 50  # patients in the rarest class: below this, one test set says too little
_VOXELS_IN_A_MINUTE = 8000
_GPU_FACTOR = 16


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
        source = Path(scratch, "cohort")
        if data is None:
            write_phantoms(Path(scratch, "phantoms"), options.phantoms, seed)
            cohort(Path(scratch, "phantoms"), source, window=options.window, synthetic=True)
        elif not (data / INDEX).exists():
            cohort(data, source, options.labels, window=options.window)
        elif options.labels or options.window:
            raise Nas3dError(f"{data} is a cohort, whose labels and window are already fixed")
        else:
            source = data
        made = Cohort.load(source)
        for scan in made.scans if data is None else ():  # their files do not outlive this block
            scan["source"] = Path(scan["source"]).name
        fitted = Preprocessing.from_stored(made.preprocessing)
        volumes = (made.volumes(source, [index])[0] for index in range(len(made.scans)))
        if fitted.size == fitted.grid:
            voxels = _VOXELS_IN_A_MINUTE * math.sqrt(minutes / fold_count(made, options))
            voxels *= _GPU_FACTOR if gpu else 1
            finest = np.divide(fitted.field, fitted.grid)
            size = options.volume or grid_for(fitted.field, finest, voxels)
            fitted = replace(fitted, size=list(size))
            volumes = (fitted.from_grid(volume) for volume in volumes)
        elif options.volume and list(options.volume) != fitted.size:
            raise Nas3dError(f"{data} is a run's cohort, whose volume is fixed at {fitted.size}")
        replace(made, preprocessing=asdict(fitted)).save(folder, volumes)


def source_digest(data: Path | None, options: CtOptions) -> str:
    """Tells one data set from another without reading its scans."""
    if data is None:
        return "phantoms"
    if (data / INDEX).exists():
        return checksum(data / INDEX)
    entries = list_scans(data, Path(options.labels) if options.labels else None).entries
    rows = sorted((Path(e.source).name, e.patient, e.label, e.split) for e in entries)
    return hashlib.sha256(ascii(rows).encode()).hexdigest()
