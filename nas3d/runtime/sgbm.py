"""OpenCV's semi-global matcher, the baseline that nas3d is compared with."""

from __future__ import annotations

import math

import cv2
import numpy as np


class Sgbm:
    def __init__(self, max_disparity: int = 192) -> None:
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

    def __call__(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """A dense map. Padding lets the left edge match; a hole takes its farther neighbour."""
        margins = ((0, 0), (self.span, 0), (0, 0))
        padded = [np.pad(view.astype(np.uint8), margins, "edge") for view in (left, right)]
        disparity = self.matcher.compute(padded[0], padded[1])[:, self.span :] / 16
        for row in disparity:
            matched, holes = np.flatnonzero(row >= 0), np.flatnonzero(row < 0)
            if matched.size:
                after = np.searchsorted(matched, holes)
                row[holes] = row[matched.take([after - 1, after], mode="clip")].min(0)
        return disparity.clip(0)
