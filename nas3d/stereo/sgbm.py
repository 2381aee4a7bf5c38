"""OpenCV's semi-global matcher, the baseline that nas3d is compared with."""

from __future__ import annotations

import math
from collections.abc import Sequence

import cv2
import numpy as np

from nas3d.stereo.prediction import Prediction


class Sgbm:
    def __init__(self, max_disparity: int = 192, size: Sequence[int] | None = None) -> None:
        """Pairs larger than `size` are scaled down to it, as for a bundle of that size."""
        self._size = size
        self.span = 16 * math.ceil(max_disparity / 16)
        self.matcher = cv2.StereoSGBM.create(
            numDisparities=self.span,
            blockSize=3,
            P1=432,
            P2=1728,
            disp12MaxDiff=1,
            preFilterCap=63,
            uniquenessRatio=10,
            speckleWindowSize=100,
            speckleRange=2,
            mode=cv2.STEREO_SGBM_MODE_SGBM_3WAY,
        )

    def __call__(self, left: np.ndarray, right: np.ndarray) -> Prediction:
        """Dense, with a confidence of 1 where it matched. A hole takes its farther neighbour."""
        height, width = left.shape[:2]
        shrink = min(1, *np.divide(self._size or (height, width), (height, width)))
        size = max(1, round(width * shrink)), max(1, round(height * shrink))
        views = [cv2.resize(view, size, interpolation=cv2.INTER_AREA) for view in (left, right)]
        margins = ((0, 0), (self.span, 0), (0, 0))  # so that the left edge can match
        padded = [np.pad(view.astype(np.uint8), margins, "edge") for view in views]
        disparity = self.matcher.compute(padded[0], padded[1])[:, self.span :] / np.float32(16)
        confidence = (disparity > 0).astype(np.float32)
        for row in disparity:
            matched, holes = np.flatnonzero(row >= 0), np.flatnonzero(row < 0)
            if matched.size:
                after = np.searchsorted(matched, holes)
                row[holes] = row[matched.take([after - 1, after], mode="clip")].min(0)
        dense, valid = (
            cv2.resize(plane, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
            for plane in (disparity.clip(0) * np.float32(width / size[0]), confidence)
        )
        return Prediction(dense, valid, left)
