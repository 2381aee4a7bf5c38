"""Marked lesions: coordinates, slices or masks. They supervise training, and they score maps."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from nas3d.artifacts.files import read_json, write_json
from nas3d.artifacts.progress import progress
from nas3d.ct.cohort.label_sheet import USUAL_NAMES, column_key, read_table
from nas3d.ct.cohort.labels import is_healthy, ticks
from nas3d.ct.cohort.matching import match_key
from nas3d.ct.cohort.store import Cohort
from nas3d.ct.scans.files import read_scan
from nas3d.ct.scans.scan import Scan
from nas3d.errors import Nas3dError

MARKS = "lesions.json"
NEAR_MM = 10
_NAMES = {
    "patient": (*USUAL_NAMES["patient"], "seriesuid"),
    "path": USUAL_NAMES["path"],
    **{axis: (axis, f"coord{axis}", f"{axis}mm") for axis in "xyz"},
    "diameter": ("diameter", "diametermm", "size", "sizemm"),
    "slice": ("slice", "slicenumber", "sliceno"),
    "mask": ("mask", "maskpath", "maskfile", "segmentation"),
}
_MOST_REGIONS = 1000


class Mark(NamedTuple):
    """A box in a scan's upright voxels, or the ball inside it."""

    shape: str
    """point, slice or mask"""
    centre: list[float]
    half: list[float]
    findings: list[str]
    """The `column_key`s of those that it shows. None are named if it shows all."""

    def shows(self, finding: str | None) -> bool:
        return not self.findings or finding is None or column_key(finding) in self.findings

    def holds(self, voxel: Sequence[float], spacing: np.ndarray) -> bool:
        """Whether a peak there is on the marked slice, or within `NEAR_MM` of the lesion."""
        offset = np.abs(np.subtract(voxel, self.centre))
        if self.shape == "point":
            return bool(np.linalg.norm(offset * spacing) <= self.half[0] * spacing[0] + NEAR_MM)
        beyond = np.linalg.norm((offset - self.half).clip(0) * spacing)
        return bool(beyond <= (0 if self.shape == "slice" else NEAR_MM))


class LesionSheet:
    """The rows of a sheet of lesions, matched to the scans that have these sources and patients."""

    def __init__(
        self, sheet: Path, scans: Sequence[tuple[str, str]], findings: Sequence[str] = ()
    ) -> None:
        needs = {
            "of patients or paths": (*_NAMES["patient"], *_NAMES["path"]),
            "x, slice or mask": (*_NAMES["x"], *_NAMES["slice"], *_NAMES["mask"]),
        }
        self.sheet, table = sheet, read_table(sheet, needs)
        places = {role: table.place(names, sheet) for role, names in _NAMES.items()}
        ticked = {
            name: marks
            for place, name in enumerate(table.header)
            if place not in places.values()
            and (marks := ticks([row[place] for _, row in table.rows]))
        }
        named = {column_key(name): ticked[name] for name in ticked}
        named = {key: named[key] for key in map(column_key, findings) if key in named}
        clear = [m for name, m in ticked.items() if is_healthy(name) or _denies(name)]
        owners, self.rows = _owners(scans), defaultdict(list)
        for index, (number, row) in enumerate(table.rows):
            cells = {role: row[place] for role, place in places.items() if place is not None}
            shown = [key for key, marks in named.items() if marks[index]]
            if not (shown if named else not any(marks[index] for marks in clear)):
                continue
            path = cells.get("path", "").replace("\\", "/")
            keys = [str((sheet.parent / path).resolve()), Path(path).name] if path else []
            keys = keys or [match_key(cells.get("patient", ""))]
            own = next((owners[key] for key in keys if key in owners), [])
            if len(own) > 1:
                raise Nas3dError(f"{sheet} row {number} fits {len(own)} scans: give it a path")
            for scan in own:
                self.rows[scan].append((number, cells, shown))
        if not self.rows:
            raise Nas3dError(f"{sheet} marks none of the scans: check its patients or paths")

    def marks(self, index: int, scan: Scan) -> list[Mark]:
        """Of the scan of that `index`, which has been read."""
        marks = []
        for number, cells, shown in self.rows.get(index, ()):
            try:
                for shape, centre, half in self._boxes(cells, scan):
                    if ((centre < -0.5) | (centre + 0.5 > scan.voxels.shape)).any():
                        raise ValueError("it lies outside its scan")
                    marks.append(Mark(shape, *scan.upright_box(centre, half), shown))
            except ValueError as error:
                raise Nas3dError(f"{self.sheet} row {number} is not a lesion: {error}") from error
        return marks

    def _boxes(
        self, cells: dict[str, str], scan: Scan
    ) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Centres and half sides, in the voxels as they are stored."""
        size = np.array(scan.voxels.shape)
        if cells.get("mask"):
            mask = read_scan(self.sheet.parent / cells["mask"].replace("\\", "/"))
            turned = mask.voxels if mask.axes_mm is None else mask.upright()
            if turned.shape != (scan.voxels if mask.axes_mm is None else scan.upright()).shape:
                raise ValueError("its mask has another size than its scan")
            marked = (turned if mask.axes_mm is None else scan.as_stored(turned)) > 0
            for region in itertools.islice(_regions(marked), _MOST_REGIONS):
                start, stop = np.array([(part.start, part.stop) for part in region]).T
                yield "mask", (start + stop - 1) / 2, (stop - start) / 2
        elif cells.get("x"):
            if scan.axes_mm is None:
                raise ValueError("its scan has no millimetres, so mark slices or masks")
            place = np.array([_number(cells.get(axis, "")) for axis in "xyz"]) - scan.origin_mm
            radius = _number(cells.get("diameter") or "0") / 2
            steps = np.linalg.norm(scan.axes_mm, axis=1)
            yield "point", place @ np.linalg.inv(scan.axes_mm), radius / steps
        elif cells.get("slice"):
            centre = np.array([_number(cells["slice"]) - 1, *(size[1:] - 1) / 2])
            yield "slice", centre, np.array([0.5, *size[1:] / 2])


def _regions(marked: np.ndarray) -> Iterator[tuple[slice, ...]]:
    """The boxes of each slice's regions, which follow a winding lesion better than one box."""
    for index in np.flatnonzero(marked.any((1, 2))).tolist():
        for box in ndimage.find_objects(ndimage.label(marked[index])[0]):
            yield slice(index, index + 1), *box


def _number(cell: str) -> float:
    if not np.isfinite(value := float(cell.replace(",", "."))):
        raise ValueError(f"'{cell}' is not a number")
    return value


def _denies(name: str) -> bool:
    return name.casefold().startswith(("no ", "no_", "no-"))


def _owners(scans: Sequence[tuple[str, str]]) -> dict[str, list[int]]:
    owners = defaultdict(list)
    for index, (source, patient) in enumerate(scans):
        for key in {source, Path(source).name, match_key(patient)}:
            owners[key].append(index)
    return owners


def store_marks(folder: Path, sheet: Path, cohort: Cohort) -> None:
    """Keep in a run's cohort what the `sheet` marks in its scans."""
    scans = [(row["source"], row["patient"]) for row in cohort.scans]
    lesions, marks = LesionSheet(sheet, scans, list(cohort.findings)), {}
    for index in progress("reading lesions", len(lesions.rows), items=lesions.rows):
        row = cohort.scans[index]
        if "survey" not in row:
            raise Nas3dError(f"{sheet} needs a cohort of this version: make it again")
        scan = read_scan(row["source"], cohort.preprocessing.series)
        marks[str(index)] = lesions.marks(index, scan)
    write_json(folder / MARKS, {"marks": marks}, sealed=True, indent=None)


def stored_marks(folder: Path) -> dict[int, list[Mark]]:
    if not (folder / MARKS).exists():
        return {}
    marks = read_json(folder / MARKS, {"marks": dict}, sealed=True)["marks"]
    return {int(index): [Mark(*mark) for mark in own] for index, own in marks.items()}
