"""A stereo bundle as a function from two views, of any size, to disparity."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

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
    _told = False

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
        tensors = (self._tensor(view, rows, columns) for view in views)
        outputs = self._runner(dict(zip(("left", "right"), tensors, strict=True)))
        disparity, confidence = (output[0, 0, :rows, :columns] for output in outputs)
        if shrink < 1:
            disparity = cv2.resize(disparity, (width, height)) * np.float32(width / columns)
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

    def _tensor(self, view: np.ndarray, rows: int, columns: int) -> np.ndarray:
        if view.shape[:2] != (rows, columns):
            view = cv2.resize(view, (columns, rows), interpolation=cv2.INTER_AREA)
        below, beside = self.size[0] - rows, self.size[1] - columns
        view = cv2.copyMakeBorder(view, 0, below, 0, beside, cv2.BORDER_REPLICATE)
        return np.array([cv2.split(view)], np.float32)
