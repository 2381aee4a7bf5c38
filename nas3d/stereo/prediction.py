"""What a stereo network finds in one pair, and the files that it becomes."""

from __future__ import annotations

import json
import math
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
    max_depth_m: float = math.inf
    problem: str | None = None
    """Why this frame has no depth at all, if it has none."""

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.disparity, self.confidence))

    @property
    def calibrated(self) -> Rig:
        if self.rig is None:
            raise Nas3dError("depth needs a calibration: give --calib, or --focal and --baseline")
        return self.rig

    @cached_property
    def confident(self) -> np.ndarray:
        """Which pixels have at least `min_confidence`, and any at all."""
        return self.confidence >= max(self.min_confidence, 1e-9)

    @cached_property
    def trusted(self) -> np.ndarray:
        """Which pixels are `confident` and, given a calibration, have a depth in range."""
        if self.rig is None:
            return self.confident
        farthest = self.rig.intrinsics()["fx"] * self.rig.baseline_m / self.max_depth_m
        return self.confident & (
            self.disparity >= max(_LEAST_PARALLAX_PX, farthest) - self.rig.offset_px
        )

    @cached_property
    def depth(self) -> np.ndarray:
        """Metres along the camera's axis, and NaN where the pixel is not `trusted`."""
        return self.calibrated.depth(self.disparity, self.trusted)

    def cloud(self) -> tuple[np.ndarray, np.ndarray]:
        """The trusted pixels' (N, 3) points in metres, and their RGB colours."""
        colours = np.compress(self.trusted.ravel(), _bytes(self.left).reshape(-1, 3), axis=0)
        return self.calibrated.points(self.depth, self.trusted), colours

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
            "picture": lambda: image_bytes(self.picture()),
            "depth": lambda: pfm_bytes(self.depth),
            "cloud": lambda: _ply(*self.cloud()),
            "rectified": lambda: image_bytes(_bytes(self.left)),
            "millimetres": lambda: image_bytes(self.millimetres()),
            "camera": lambda: json.dumps(self.calibrated.intrinsics(), indent=1).encode(),
            "maps": lambda: pfm_bytes(np.vstack(list(self.calibrated.source_pixels()))),
            "problem": lambda: f"{self.problem or ''}\n".encode(errors="replace"),
        }
        if outputs is None:
            outputs = list(encoders)[: 3 if self.rig is None else 6 if self.rig.lenses else 5]
        if unknown := [name for name in outputs if name not in encoders]:
            raise Nas3dError(f"one pair has no output '{unknown[0]}'; it has {', '.join(encoders)}")
        names = list(outputs)
        if {"depth", "millimetres", "maps"} & set(outputs):
            names.append("camera")
        if self.problem and names:
            names.append("problem")
        return {OUTPUTS[name]: encoders[name]() for name in names}

    def millimetres(self) -> np.ndarray:
        """`depth` as uint16, with 0 where there is none or it is past 65.535 m."""
        scaled = self.depth * 1000 + 0.5
        return np.where(scaled < 65536, scaled, 0).astype(np.uint16)

    def picture(self, limits: tuple[float, float] | None = None) -> np.ndarray:
        """RGB. `limits` are the disparities at the ends of its scale; by default it has its own."""
        return disparity_picture(
            self.disparity, self.rig, self.trusted if self.rig else None, limits
        )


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
