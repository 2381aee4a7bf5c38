"""Disparity in colour."""

from __future__ import annotations

import cv2
import numpy as np

_BAR_ROWS = 20


def disparity_picture(disparity: np.ndarray) -> np.ndarray:
    """RGB, from blue (far) to red (near), above a bar that gives the scale in pixels."""
    width = disparity.shape[1]
    low, high = np.percentile(disparity[::2, ::2], (0.5, 99.5))
    low, high = np.floor(low), np.floor(high) + 1
    bar = np.tile(np.linspace(low, high, width, dtype=np.float32), (_BAR_ROWS, 1))
    shades = ((np.vstack([disparity, bar]) - low) * (255 / (high - low))).clip(0, 255)
    picture = cv2.applyColorMap(shades.astype(np.uint8), cv2.COLORMAP_TURBO)
    font = (cv2.FONT_HERSHEY_SIMPLEX, 0.45)
    for value, side in ((low, 0), (high, 1)):
        label = f"{value:.0f} px"
        room = width - cv2.getTextSize(label, *font, 1)[0][0] - 8
        origin = (4 + side * room, len(picture) - 5)
        cv2.putText(picture, label, origin, *font, (255, 255, 255), 1, cv2.LINE_AA)
    return cv2.cvtColor(picture, cv2.COLOR_BGR2RGB)
