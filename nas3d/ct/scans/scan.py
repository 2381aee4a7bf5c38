"""A scan in memory."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from nas3d.errors import Nas3dError

MAX_VOXELS = 1024 * 1024 * 1024
AIR_HU = -1000
_MOST_MASK_LABELS = 200


def check_size(shape: tuple[int, ...], source: object) -> None:
    if not 0 < math.prod(shape) <= MAX_VOXELS:
        size = "x".join(map(str, shape))
        raise Nas3dError(f"{source} is {size} voxels; a scan may have 1 to {MAX_VOXELS:,}")


@dataclass(frozen=True)
class Header:
    """What DICOM says besides geometry. Other formats say none of it."""

    modality: str = ""
    series: str = ""
    """The kind of series that was read."""
    rival_series: tuple[str, ...] = ()
    """The kinds that would have served as well, that one included."""
    patient_id: str = field(default="", repr=False)
    name_and_birth: str = field(default="", repr=False)
    study: str = field(default="", repr=False)
    settings: dict[str, str] = field(default_factory=dict)
    """How the scan was made, which a cohort audits for shortcuts."""


@dataclass(frozen=True, eq=False)
class Scan:
    voxels: np.ndarray
    """float32, (slices, rows, columns) as the source has them."""
    axes_mm: np.ndarray | None = None
    """3x3: row i is one step along the array's axis i, in LPS millimetres. None for pictures."""
    origin_mm: np.ndarray | None = None
    header: Header = field(default_factory=Header)
    notes: list[str] = field(default_factory=list)
    """What the reader chose, changed or left out."""

    @cached_property
    def _turn(self) -> tuple[list[int], tuple[slice, ...]]:
        """The order and flips of axes that come nearest to (superior, posterior, left)."""
        if self.axes_mm is None:
            return [0, 1, 2], ()
        cosines = (self.axes_mm / np.linalg.norm(self.axes_mm, axis=1, keepdims=True))[:, ::-1]
        order, weights = [0, 0, 0], np.abs(cosines)
        for _ in range(3):
            axis, direction = np.unravel_index(weights.argmax(), weights.shape)
            order[direction] = int(axis)
            weights[axis], weights[:, direction] = -1, -1
        steps = (1 if cosines[axis, direction] > 0 else -1 for direction, axis in enumerate(order))
        return order, tuple(slice(None, None, step) for step in steps)

    def upright(self, volume: np.ndarray | None = None) -> np.ndarray:
        """A view of the voxels, or of a `volume` on their grid, in the standard orientation."""
        order, flips = self._turn
        return (self.voxels if volume is None else volume).transpose(order)[flips]

    def upright_box(self, centre: np.ndarray, half: np.ndarray) -> tuple[list[float], list[float]]:
        """A box's `centre` and `half` sides in the stored voxels, in the upright ones."""
        order, flips = self._turn
        turned = centre[order].astype(float)
        for axis in (axis for axis, flip in enumerate(flips) if flip.step < 0):
            turned[axis] = self.voxels.shape[order[axis]] - 1 - turned[axis]
        return turned.tolist(), half[order].tolist()

    def stored_axis(self, upright: int) -> int:
        return self._turn[0][upright]

    def stored_voxel(self, upright: Sequence[int]) -> np.ndarray:
        order, flips = self._turn
        voxel = np.array(upright)
        for axis in (axis for axis, flip in enumerate(flips) if flip.step < 0):
            voxel[axis] = self.voxels.shape[order[axis]] - 1 - voxel[axis]
        return voxel[np.argsort(order)]

    def as_stored(self, upright: np.ndarray) -> np.ndarray:
        order, flips = self._turn
        return upright[flips].transpose(np.argsort(order))

    @property
    def spacing(self) -> np.ndarray:
        """Along the upright axes, in millimetres; ones for pictures."""
        if self.axes_mm is None:
            return np.ones(3)
        return np.linalg.norm(self.axes_mm, axis=1)[self._turn[0]]

    @cached_property
    def units(self) -> str:
        """The kind of values. Files other than DICOM do not say, so their range decides."""
        modality = self.header.modality
        if modality == "CT" or (modality in ("", "OT") and self.voxels.min() < -20):
            return "HU"
        peak = self.voxels.max()
        return "0 to 1" if peak <= 1 else "8-bit" if peak <= 255 else "16-bit"

    @cached_property
    def is_mask(self) -> bool:
        """Whether it holds a few whole numbers in solid regions, as a segmentation does."""
        if self.header.modality or self.units == "HU":
            return False
        marked = self.voxels[:, :, 1:] > self.voxels.min()
        values, before = self.voxels[:, :, 1:][marked], self.voxels[:, :, :-1][marked]
        labels = np.unique(values[:: 1 + values.size // 2**20])
        if len(labels) <= 3:
            return True
        few = len(labels) <= (32 if self.axes_mm is None else _MOST_MASK_LABELS)
        return bool(few and not (labels % 1).any() and (values == before).mean() > 0.7)

    @cached_property
    def content_hash(self) -> str:
        """The same for copies in any format and orientation."""
        volume = self.upright()
        digest = hashlib.sha256(str(volume.shape).encode())
        for plane in volume:
            digest.update(np.ascontiguousarray(plane + np.float32(0)).data)
        return digest.hexdigest()
