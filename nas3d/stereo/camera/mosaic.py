"""Raw colour frames that were saved as grey. The matcher would lock on to their Bayer pattern."""

from __future__ import annotations

import cv2
import numpy as np

_BLOCK = 16
_SMOOTH = np.array([0.25, 0.5, 0.25], np.float32)


def is_mosaic(view: np.ndarray) -> bool:
    """Whether grey levels alternate from pixel to pixel, in step over whole blocks."""
    if min(view.shape[:2]) < 2 * _BLOCK or np.ptp(view[::_BLOCK, ::_BLOCK], axis=2).max() > 2:
        return False
    grey = view[..., 1].astype(np.float32)
    ripple = grey - demosaicked(grey)
    rows, columns = (side // _BLOCK for side in grey.shape)
    blocks = ripple[: rows * _BLOCK, : columns * _BLOCK].reshape(
        rows, -1, 2, columns, _BLOCK // 2, 2
    )
    in_step = (blocks.mean((1, 4)) ** 2).mean((1, 3))
    share = in_step / ((blocks**2).mean((1, 2, 4, 5)) + 1)
    return bool(np.quantile(share, 0.8) > 0.25)


def demosaicked(view: np.ndarray) -> np.ndarray:
    """Grey: this kernel takes red and blue once and green twice, whatever the pattern's order."""
    return cv2.sepFilter2D(view, -1, _SMOOTH, _SMOOTH)
