"""The one path from a scan to a network's input, for training, prediction and CAM."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nas3d.ct.scans.scan import AIR_HU, Scan
from nas3d.errors import Nas3dError

TISSUE_HU = -900  # lungs lie above this, and the air around a patient below
_THICK = 1.8  # a slice's step, in pixels
_CACHED_VOXELS = 2**21
_WHOLE_SLICE_PX = 128
_MULTIPLE = 4
_UNSIZED = ", without a voxel size"


@dataclass(frozen=True)
class Survey:
    """What one scan tells about the settings its cohort needs. Lengths are along upright axes."""

    kind: str
    spacing: list[float]
    shape: list[int]
    start: list[int]
    """With `stop`, the box around everything that is not background, in voxels."""
    stop: list[int]
    window: list[float]
    object_size: float
    """The volume that is not background."""

    @classmethod
    def of(cls, scan: Scan) -> Survey:
        volume = scan.upright()
        stride = 1 + volume[0].size // 2**16
        sample = volume[:, ::stride, ::stride]
        if sample.min() == sample.max():
            stride, sample = 1, volume
        background = TISSUE_HU if scan.units == "HU" else sample.min()
        solid = sample > (background if sample.max() > background else sample.min())
        start, stop = [], []
        for axis, step in enumerate((1, stride, stride)):
            filled = np.flatnonzero(solid.any(tuple({0, 1, 2} - {axis})))
            start.append(max(0, int(filled[0] - 1) * step + 1))
            stop.append(min(int(filled[-1] + 1) * step, volume.shape[axis]))
        low = max(float(sample.min()), AIR_HU)
        inside = sample[solid]
        high = float(np.percentile(inside[:: 1 + inside.size // 2**18], 99.9))
        size = float(inside.size * stride**2 * scan.spacing.prod())
        kind = scan.units + (_UNSIZED if scan.axes_mm is None else "")
        return cls(kind, scan.spacing.tolist(), list(volume.shape), start, stop, [low, high], size)


@dataclass(frozen=True)
class Preprocessing:
    """Turn upright, centre on the object, window to 0..1 and resample. Nothing solid is cut off:
    an object larger than the field is squeezed into it."""

    kind: str
    window: list[float]
    field: list[float]
    """Its sides, in millimetres, or in voxels for scans without a voxel size."""
    stretch_slices: bool
    """Whether every scan fills the field's depth: whole scans of unknown thickness do."""
    grid: list[int]
    """The size at which a cohort caches the field."""
    size: list[int]
    """The size at which the network sees it."""
    series: Sequence[str] = ()
    """Words for the DICOM series to read, where a study has several."""
    whole_slices: bool = False
    """Whether slices are so thick that each is kept whole: a blend of two has the edges of both."""

    @classmethod
    def fit(cls, surveys: Sequence[Survey], window: Sequence[float] | None = None) -> Preprocessing:
        """Large fields and windows are rounded, so that a cohort's folds mostly agree on them."""
        spacings = np.array([survey.spacing for survey in surveys])
        spacing = np.median(spacings, axis=0)
        usual = np.isclose(spacings, spacing).mean(0) > 0.5
        spacing = np.where(usual, spacing, _rounded(spacing, 4, np.floor))
        sides = [np.subtract(survey.stop, survey.start) * survey.spacing for survey in surveys]
        kind = commonest_kind(surveys)
        whole = np.median([survey.shape[1] for survey in surveys]) >= _WHOLE_SLICE_PX
        stretch = bool(whole and kind.endswith(_UNSIZED))
        counts = np.percentile(sides, 97, axis=0) / spacing - 1e-6
        counts = _rounded(counts, np.array([4 if stretch else 8, 8, 8]), np.ceil)
        field = _multiples(counts, math.ceil) * spacing
        grid = grid_for(field, spacing, _CACHED_VOXELS)
        lows, highs = np.array([survey.window for survey in surveys]).T
        low, high = window or (np.percentile(lows, 10), np.percentile(highs, 90))
        if not window and high > low:
            step = 2 ** np.floor(np.log2((high - low) / 4))
            low, high = max(step * np.floor(low / step), AIR_HU), step * np.ceil(high / step)
        if high <= low:
            raise Nas3dError(f"the window must run from low to high, not {low:g} to {high:g}")
        thick = stretch or bool(spacing[0] >= _THICK * field[2] / grid[2])
        return cls(kind, [float(low), float(high)], field.tolist(), stretch, grid, grid, (), thick)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Preprocessing:
        return cls(**{name: stored[name] for name in cls.__dataclass_fields__ if name in stored})

    @property
    def voxel(self) -> list[float]:
        """The sides of the network's voxels, in the field's unit."""
        return np.divide(self.field, self.size).tolist()

    @property
    def unit(self) -> str:
        return "voxels" if self.kind.endswith(_UNSIZED) else "mm"

    def box(self, survey: Survey) -> tuple[np.ndarray, np.ndarray]:
        """The field's corner and sides in the scan's upright voxels, 0 being the first's edge."""
        solid = np.subtract(survey.stop, survey.start)
        sides = np.maximum(np.divide(self.field, survey.spacing), solid)
        if self.stretch_slices:
            sides[0] = solid[0]
        return np.floor(survey.start + (solid - sides) / 2 + 0.25), sides

    def to_grid(self, scan: Scan, survey: Survey) -> np.ndarray:
        low, high = self.window
        volume, (corner, sides) = scan.upright(), self.box(survey)
        widths: list[Any] = list(sides / self.grid)
        places = [
            start + (np.arange(n) + 0.5) * side / n
            for start, side, n in zip(corner, sides, self.grid, strict=True)
        ]
        if self.whole_slices:
            first, last = (np.floor(places[0] + end * widths[0] + 0.5) for end in (-0.5, 0.5))
            first = np.where(last > first, first, np.floor(places[0]))
            widths[0] = np.maximum(last - first, 1)
            places[0] = first + widths[0] / 2
        deep, down, across = map(sampling, volume.shape, places, widths)
        planes = np.stack([down @ (plane.clip(low, high) - low) @ across.T for plane in volume])
        return (np.tensordot(deep, planes, 1) / np.float32(high - low)).astype(np.float16)

    def from_grid(self, cached: np.ndarray) -> np.ndarray:
        """(D, H, W) float16, from what `to_grid` gave."""
        if self.size == self.grid:
            return cached
        matrices = [
            sampling(length, (np.arange(n) + 0.5) * length / n, length / n)
            for length, n in zip(self.grid, self.size, strict=True)
        ]
        return resample(cached, matrices).astype(np.float16)


def commonest_kind(surveys: Sequence[Survey]) -> str:
    return Counter(survey.kind for survey in surveys).most_common(1)[0][0]


def check_kind(survey: Survey, kind: str, source: object) -> None:
    # A file format that must give a voxel size gives ones when there is none.
    unsized = survey.spacing == [1, 1, 1] and survey.kind + _UNSIZED == kind
    if survey.kind != kind and not unsized:
        raise Nas3dError(
            f"{source} has values of the kind '{survey.kind}', not the cohort's '{kind}'"
        )


def grid_for(field: Sequence[float] | np.ndarray, finest: np.ndarray, voxels: float) -> list[int]:
    """At most about `voxels`, as near to cubes as can be without going finer than `finest`."""
    edge = finest.min()
    while np.prod(counts := np.divide(field, np.maximum(finest, edge))) > voxels:
        edge *= 1.01
    return _multiples(counts, round).tolist()


def _rounded(values: np.ndarray, steps: int | np.ndarray, rounding: Any) -> np.ndarray:
    """To one of so many `steps` between each power of two and the next."""
    step = 2 ** np.floor(np.log2(values)) / steps
    return step * rounding(values / step)


def _multiples(counts: np.ndarray, rounding: Any) -> np.ndarray:
    return np.array([_MULTIPLE * max(2, rounding(count / _MULTIPLE)) for count in counts])


def sampling(length: int, places: np.ndarray, width: float | np.ndarray = 1) -> np.ndarray:
    """A matrix that averages `length` voxels over boxes at `places`, with zeros beyond them.

    A box is never narrower than a voxel, which makes enlarging linear.
    """
    half, edges = np.maximum(width, 1).reshape(-1, 1) / 2, np.arange(length)
    overlap = np.minimum(places[:, None] + half, edges + 1) - np.maximum(
        places[:, None] - half, edges
    )
    return (overlap.clip(0) / (2 * half)).astype(np.float32)


def resample(volume: np.ndarray, matrices: Sequence[np.ndarray]) -> np.ndarray:
    deep, down, across = matrices
    return down @ np.tensordot(deep, volume.astype(np.float32), 1) @ across.T
