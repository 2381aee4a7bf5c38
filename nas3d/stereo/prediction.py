"""What a stereo network finds in one pair, and the files that it becomes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from nas3d.artifacts.images import image_bytes
from nas3d.errors import Nas3dError
from nas3d.stereo.camera.calibration import Rig
from nas3d.stereo.images import pfm_bytes
from nas3d.stereo.pictures import disparity_picture
from nas3d.stereo.result_folder import OUTPUTS, result_folder

MIN_CONFIDENCE = 0.8
_LEAST_PARALLAX_PX = 1  # below this, a point could as well be at infinity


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
    def trusted(self) -> np.ndarray:
        """Which pixels have at least `min_confidence` and, given a calibration, a depth."""
        confident = self.confidence >= max(self.min_confidence, 1e-9)
        if self.rig is None:
            return confident
        return confident & (self.disparity >= _LEAST_PARALLAX_PX - self.rig.offset_px)

    @cached_property
    def depth(self) -> np.ndarray:
        """Metres along the camera's axis, and NaN where the pixel is not `trusted`."""
        return self._calibrated.depth(self.disparity, self.trusted)

    def cloud(self) -> tuple[np.ndarray, np.ndarray]:
        """The trusted pixels' (N, 3) points in metres, and their RGB colours."""
        colours = np.compress(self.trusted.ravel(), _bytes(self.left).reshape(-1, 3), axis=0)
        return self._calibrated.points(self.depth, self.trusted), colours

    def save(
        self, folder: str | Path, overwrite: bool = False, outputs: Sequence[str] | None = None
    ) -> None:
        """Write `outputs`, by default all that there are."""
        with result_folder(Path(folder), overwrite) as results:
            results.write("", self.files(outputs))

    def files(self, outputs: Sequence[str] | None = None) -> dict[str, bytes]:
        """The content of each of `outputs`, by its file's name."""
        encoders = {
            "disparity": lambda: pfm_bytes(self.disparity),
            "confidence": lambda: image_bytes(_bytes(255 * self.confidence)),
            "picture": lambda: image_bytes(self._picture()),
            "depth": lambda: pfm_bytes(self.depth),
            "cloud": lambda: _ply(*self.cloud()),
            "rectified": lambda: image_bytes(_bytes(self.left)),
        }
        if outputs is None:
            outputs = list(encoders)[: 3 if self.rig is None else 6 if self.rig.lenses else 5]
        return {OUTPUTS[name]: encoders[name]() for name in outputs}

    def _picture(self) -> np.ndarray:
        return disparity_picture(self.disparity, self.rig, self.trusted if self.rig else None)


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
