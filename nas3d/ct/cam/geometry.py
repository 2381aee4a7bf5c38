"""Where the cells of a network's map lie in its input, and the one way back from them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nas3d.ct.preprocessing import resample

_BLUR = 0.6  # cells


@dataclass(frozen=True)
class Geometry:
    """Along each axis, cell i is centred on the input's voxel `offsets` + i * `strides`."""

    strides: list[float]
    offsets: list[float]

    def about_the_centre(self, size: Sequence[int], cells: Sequence[int]) -> Geometry:
        """That of a map which is averaged with the map of the mirrored input."""
        spans = np.subtract(cells, 1) * self.strides
        return Geometry(self.strides, ((np.subtract(size, 1) - spans) / 2).tolist())

    @classmethod
    def of_halvings(
        cls, size: Sequence[int], cells: Sequence[int], centred: bool, mirrored: bool
    ) -> Geometry:
        """For a bundle of format 1. Halving rounds down if it is `centred`, and else up."""
        strides = []
        for side, count in zip(size, cells, strict=True):
            stride = 1
            while (side // stride if centred else -(-side // stride)) > count:
                stride *= 2
            strides.append(float(stride))
        found = cls(strides, [(stride - 1) / 2 * centred for stride in strides])
        return found.about_the_centre(size, cells) if mirrored else found

    def spread(self, coarse: np.ndarray, places: Sequence[np.ndarray]) -> np.ndarray:
        """The positive part of `coarse` at these voxels of the input, with its peak's height kept.

        A smooth kernel lets a peak fall between cells; linear ones pin it to a cell's centre.
        """
        matrices = []
        for own, stride, offset, count in zip(
            places, self.strides, self.offsets, coarse.shape, strict=True
        ):
            distances = ((own - offset) / stride)[:, None] - np.arange(count)
            matrices.append(np.nan_to_num(np.exp(-0.5 * (distances / _BLUR) ** 2)).astype("f"))
        fine = resample(coarse.clip(0), matrices)
        if (peak := fine.max()) > 0:
            fine *= coarse.max() / peak
        return fine
