"""A stereo bundle as a function from two views, of any size, to disparity."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from nas3d.artifacts.bundle import Bundle
from nas3d.artifacts.files import new_results
from nas3d.errors import Nas3dError
from nas3d.runtime.images import as_views, read_views, write_disparity, write_image
from nas3d.runtime.model import Model
from nas3d.runtime.pictures import disparity_picture

FILES = CONFIDENCE, PICTURE, DISPARITY = "confidence.png", "disparity.png", "disparity.pfm"
log = logging.getLogger("nas3d")


class Prediction(NamedTuple):
    """Two (H, W) float32 maps of the left view."""

    disparity: np.ndarray
    """In pixels of the given views."""
    confidence: np.ndarray
    """The estimated chance, from 0 to 1, that the disparity is within 2 px."""

    def save(self, folder: str | Path, overwrite: bool = False) -> None:
        with new_results(Path(folder), FILES, overwrite) as draft:
            write_disparity(draft / DISPARITY, self.disparity)
            write_image(draft / PICTURE, disparity_picture(self.disparity))
            write_image(draft / CONFIDENCE, cv2.convertScaleAbs(self.confidence, alpha=255))


class StereoModel(Model):
    def __init__(self, bundle: Bundle, backend: str | None, threads: int | None) -> None:
        super().__init__(bundle, backend, threads)
        self._feeds = {name: np.empty((1, 3, *self.size), np.float32) for name in ("left", "right")}
        self._told = False

    def __call__(self, left: np.ndarray, right: np.ndarray) -> Prediction:
        """Rectified views, (H, W, 3) in RGB order or (H, W) grey. One call at a time."""
        views = as_views(left, right)
        height, width = views[0].shape[:2]
        shrink = min(self.size[0] / height, self.size[1] / width, 1)
        rows, columns = max(1, round(height * shrink)), max(1, round(width * shrink))
        if shrink < 1 and not self._told:
            self._told = True
            log.warning(
                "a %dx%d pair is scaled down to fit this %dx%d bundle; "
                "extract with --size %dx%d to keep full accuracy",
                *(height, width, *self.size, height, width),
            )
        for view, tensor in zip(views, self._feeds.values(), strict=True):
            _fill(tensor[0], view, rows, columns)
        outputs = self._runner(self._feeds)
        disparity, confidence = (output[0, 0, :rows, :columns] for output in outputs)
        if shrink < 1:
            disparity = cv2.resize(
                disparity * np.float32(width / columns),
                (width, height),
                interpolation=cv2.INTER_NEAREST_EXACT,
            )
            confidence = cv2.resize(confidence, (width, height))
        return Prediction(disparity, confidence)

    def predict_files(
        self, sources: Sequence[str | Path], out: str | Path, overwrite: bool = False
    ) -> dict[str, Any]:
        """Write the maps of the left and right image files into the folder `out`."""
        if len(sources) != 2:
            raise Nas3dError(f"a stereo bundle takes a left and a right image, not {len(sources)}")
        prediction = self(*read_views(*map(Path, sources)))
        prediction.save(out, overwrite)
        return {"out": str(Path(out, DISPARITY)), "size": prediction.disparity.shape}


def _fill(tensor: np.ndarray, view: np.ndarray, rows: int, columns: int) -> None:
    """Put `view` into the top left of (3, H, W), and repeat its last row and column beyond."""
    if view.shape[:2] != (rows, columns):
        view = cv2.resize(view, (columns, rows), interpolation=cv2.INTER_AREA)
    for plane, channel in zip(tensor, cv2.split(view), strict=True):
        plane[:rows, :columns] = channel
    tensor[:, :rows, columns:] = tensor[:, :rows, columns - 1 : columns]
    tensor[:, rows:] = tensor[:, rows - 1 : rows]
