"""Disparity in colour."""

from __future__ import annotations

import cv2
import numpy as np

from nas3d.stereo.camera.calibration import Rig

_BAR_ROWS = 20
_LABEL_COLUMNS = 150
_FONT = (cv2.FONT_HERSHEY_SIMPLEX, 0.45)


def disparity_picture(
    disparity: np.ndarray,
    rig: Rig | None = None,
    shown: np.ndarray | None = None,
    limits: tuple[float, float] | None = None,
) -> np.ndarray:
    """RGB, from blue (far) to red (near), above a scale bar: in metres if there is a `rig`.

    Pixels outside the mask `shown` are black.
    """
    width, sample = disparity.shape[1], disparity[::4, ::4]
    if shown is not None and shown[::4, ::4].any():
        sample = sample[shown[::4, ::4]]
    low, high = limits or np.percentile(sample, (0.5, 99.5))
    low, high = np.floor(low), np.floor(high) + 1
    bar = np.tile(np.linspace(low, high, width, dtype=np.float32), (_BAR_ROWS, 1))
    scaled = np.vstack([disparity, bar]).clip(low, high)
    shades = cv2.convertScaleAbs(scaled, alpha=255 / (high - low), beta=-255 * low / (high - low))
    picture = cv2.applyColorMap(shades, cv2.COLORMAP_TURBO)
    if shown is not None:
        picture[: len(shown)] = cv2.copyTo(picture[: len(shown)], shown.view(np.uint8))
    for share in np.linspace(0, 1, max(2, width // _LABEL_COLUMNS)):
        value = low + share * (high - low)
        metres = rig and float(rig.depth(value))
        label = f"{value:.3g} px" if not metres else f"{metres:.3g} m" if metres > 0 else "far"
        room = width - cv2.getTextSize(label, *_FONT, 1)[0][0] - 8
        origin = (4 + round(share * room), len(picture) - 5)
        colour = (0, 0, 0) if 0.15 < share < 0.85 else (255, 255, 255)
        cv2.putText(picture, label, origin, *_FONT, colour, 1, cv2.LINE_AA)
    return cv2.cvtColor(picture, cv2.COLOR_BGR2RGB)
