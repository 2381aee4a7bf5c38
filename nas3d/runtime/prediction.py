"""What a stereo network finds in one pair, and the files that it becomes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from nas3d.artifacts.files import new_results, write_atomically
from nas3d.errors import Nas3dError
from nas3d.runtime.camera.calibration import Rig
from nas3d.runtime.images import write_disparity, write_image
from nas3d.runtime.pictures import disparity_picture

OUTPUTS = {
    "rectified": "left.png",
    "cloud": "cloud.ply",
    "depth": "depth.pfm",
    "confidence": "confidence.png",
    "picture": "disparity.png",
    "disparity": "disparity.pfm",
}
MIN_CONFIDENCE = 0.8


@dataclass(frozen=True, eq=False)
class Prediction:
    """(H, W) float32 maps of the rectified left view. It unpacks as `disparity, confidence`."""

    disparity: np.ndarray
    """In pixels of the given views."""
    confidence: np.ndarray
    """The estimated chance, from 0 to 1, that the disparity is within 2 px."""
    left: np.ndarray
    rig: Rig | None = None
    min_confidence: float = MIN_CONFIDENCE

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.disparity, self.confidence))

    @property
    def _calibrated(self) -> Rig:
        if self.rig is None:
            raise Nas3dError("depth needs a calibration: give --calib, or --focal and --baseline")
        return self.rig

    @cached_property
    def depth(self) -> np.ndarray:
        """Metres along the camera's axis, and NaN where there is none."""
        return self._calibrated.depth(self.disparity)

    @cached_property
    def trusted(self) -> np.ndarray:
        """Which pixels have a depth, and at least `min_confidence`."""
        return (self.confidence >= self.min_confidence) & np.isfinite(self.depth)

    def cloud(self) -> tuple[np.ndarray, np.ndarray]:
        """The trusted pixels' (N, 3) points in metres, and their RGB colours."""
        colours = np.compress(self.trusted.ravel(), _bytes(self.left).reshape(-1, 3), axis=0)
        return self._calibrated.points(self.depth, self.trusted), colours

    def save(
        self, folder: str | Path, overwrite: bool = False, outputs: Sequence[str] | None = None
    ) -> None:
        """Write `outputs`, by default all that there are."""
        writers = {
            "disparity": lambda path: write_disparity(path, self.disparity),
            "confidence": lambda path: write_image(path, _bytes(255 * self.confidence)),
            "picture": lambda path: write_image(path, disparity_picture(self.disparity, self.rig)),
            "depth": lambda path: write_disparity(path, self.depth),
            "cloud": lambda path: write_atomically(path, _ply(*self.cloud())),
            "rectified": lambda path: write_image(path, _bytes(self.left)),
        }
        if outputs is None:
            outputs = list(writers)[: 3 if self.rig is None else 6 if self.rig.lenses else 5]
        with new_results(Path(folder), list(OUTPUTS.values()), overwrite) as draft:
            for name in outputs:
                writers[name](draft / OUTPUTS[name])


def _bytes(values: np.ndarray) -> np.ndarray:
    return values if values.dtype == np.uint8 else cv2.convertScaleAbs(values)


def _ply(points: np.ndarray, colours: np.ndarray) -> bytes:
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"element vertex {len(points)}",
        *(f"property float {axis}" for axis in "xyz"),
        *(f"property uchar {channel}" for channel in ("red", "green", "blue")),
        "end_header\n",
    ]
    rows = np.empty(len(points), [("point", "V12"), ("colour", "V3")])
    rows["point"], rows["colour"] = points.astype("<f4").view("V12")[:, 0], colours.view("V3")[:, 0]
    return "\n".join(header).encode() + rows.tobytes()
