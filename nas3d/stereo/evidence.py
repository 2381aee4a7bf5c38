"""Where two views hold no evidence of depth. No network is asked, so it holds for every one."""

from __future__ import annotations

from collections.abc import Sequence

import cv2
import numpy as np

_CELL_PX = 4
_WINDOW = (21, 21)  # cells
_DETAIL = np.array([[-0.25, 0.5, -0.25]], np.float32)  # along rows, as only that can be matched
_FAINTEST, _STRONGEST = 0.15, 2.0  # grey levels: rounding's steps, and what one edge may count for
_LEAST_CORRELATION = 0.3
_BURNT_OUT = np.ones((5, 5), np.uint8)  # cells


def without_evidence(views: Sequence[np.ndarray], disparity: np.ndarray) -> np.ndarray:
    """A mask of the pixels that are burnt out, or around which the aligned views share no detail.

    That is so for a blank wall, the sky, a lens cap, sensor noise, and views of different things.
    """
    height, width = disparity.shape
    rows, columns = max(1, height // _CELL_PX), max(1, width // _CELL_PX)
    whole = np.s_[: rows * _CELL_PX, : columns * _CELL_PX]  # whole cells shrink much faster
    left, right = (_cell_means(view[whole], rows, columns) for view in views)
    ours, theirs = (
        cv2.filter2D(grey, cv2.CV_32F, _DETAIL).clip(-_STRONGEST, _STRONGEST)
        for grey in (left, right)
    )
    ours[:, [0, -1]] = 0  # where the filter would take shading for detail
    shifts = cv2.resize(disparity[whole], (columns, rows), interpolation=cv2.INTER_NEAREST_EXACT)
    y, x = np.indices((rows, columns), np.float32)
    theirs = cv2.remap(theirs, x - shifts / _CELL_PX, y, cv2.INTER_LINEAR)
    shared, our_energy, their_energy = (
        cv2.blur(product, _WINDOW) for product in (ours * theirs, ours * ours, theirs * theirs)
    )
    energy = np.sqrt(abs(our_energy * their_energy)) + _FAINTEST**2
    clipped = ((left >= 254) | (left <= 1)).astype(np.uint8)
    blind = cv2.morphologyEx(clipped, cv2.MORPH_OPEN, _BURNT_OUT)
    blind[shared < _LEAST_CORRELATION * energy] = 1
    return cv2.resize(blind, (width, height), interpolation=cv2.INTER_NEAREST).view(bool)


def _cell_means(view: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """In grey. In OpenCV, two halvings take less time than one quartering."""
    grey: np.ndarray = cv2.cvtColor(view, cv2.COLOR_RGB2GRAY).astype(np.float32)
    for scale in (2, 1):
        grey = cv2.resize(grey, (scale * columns, scale * rows), interpolation=cv2.INTER_AREA)
    return grey
