"""A map over a slice, as a radiologist reads it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from nas3d.ct.scans.scan import Scan

PLANES = ("axial", "coronal", "sagittal")
_SIDES = ("RLAP", "RLSI", "APSI")  # left, right, top and bottom of each plane
_PANE_PX = 448
_BAR_PX, _LINE_PX = 64, 22
_COVER = 0.5
_WHITE = (255, 255, 255)


def colours(heat: np.ndarray) -> np.ndarray:
    """RGB, from blue at 0 to red at 1."""
    return cv2.applyColorMap(cv2.convertScaleAbs(heat, alpha=235), cv2.COLORMAP_JET)[..., ::-1]


def overlaid(grey: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """RGB, from two planes that run from 0 to 1."""
    cover = _COVER * heat[..., None]
    return (255 * grey[..., None] * (1 - cover) + colours(heat) * cover).astype(np.uint8)


def plane_picture(
    scan: Scan,
    heat: np.ndarray,
    axis: int,
    peak: Sequence[int],
    window: Sequence[float],
    caption: Sequence[str],
) -> np.ndarray:
    """The upright slice through `peak`, plain and under `heat`, in the usual orientation."""
    low, high = window
    cut: tuple[Any, ...] = (*[slice(None)] * axis, peak[axis])
    grey = ((scan.upright()[cut] - low) / (high - low)).clip(0, 1)
    sides = np.delete(scan.spacing, axis) * grey.shape
    if scan.axes_mm is None:  # pictures' slices are usually much thicker than their pixels
        sides = np.maximum(sides, sides.max() / 2)
    size = np.maximum(sides[::-1] * _PANE_PX / sides.max(), 1).astype(int).tolist()
    grey, warmth = (cv2.resize(plane[:: -1 if axis else 1], size) for plane in (grey, heat[cut]))
    letters = "" if scan.axes_mm is None else _SIDES[axis]
    panes = [_pane(overlaid(grey, cover), letters) for cover in (0 * warmth, warmth)]
    lines = [*caption, _position(scan, axis, peak) + f". Window {low:g} to {high:g}"]
    picture = np.hstack([*panes, _colour_bar()])
    picture = np.pad(picture, ((0, _LINE_PX * len(lines) + 6), (0, 0), (0, 0)))
    for row, line in enumerate(lines, start=1):
        _write(picture, line, 6, _PANE_PX + _LINE_PX * row - 3)
    return picture


def _position(scan: Scan, axis: int, peak: Sequence[int]) -> str:
    stored, stored_axis = scan.stored_voxel(peak), scan.stored_axis(axis)
    count = scan.voxels.shape[stored_axis]
    text = f"{PLANES[axis].capitalize()} slice {stored[stored_axis] + 1} of {count}"
    if scan.axes_mm is None:
        return f"{text}; sides unknown"
    place = (scan.origin_mm + stored @ scan.axes_mm)[2 - axis]
    return f"{text}, at {abs(place):.1f} mm {('SI', 'PA', 'LR')[axis][int(place < 0)]}"


def _pane(picture: np.ndarray, letters: str) -> np.ndarray:
    spare = [_PANE_PX - side for side in picture.shape[:2]]
    pane = np.pad(picture, [*((n // 2, n - n // 2) for n in spare), (0, 0)])
    middle, end = _PANE_PX // 2, _PANE_PX - 16
    places = ((4, middle), (end, middle), (middle, 16), (middle, end + 10))
    for letter, (x, y) in zip(letters, places, strict=False):
        cv2.rectangle(pane, (x - 3, y - 14), (x + 13, y + 4), (0, 0, 0), cv2.FILLED)
        _write(pane, letter, x, y)
    return pane


def _colour_bar() -> np.ndarray:
    bar, top, bottom = np.zeros((_PANE_PX, _BAR_PX, 3), np.uint8), 44, _PANE_PX - 24
    bar[top:bottom, 8:24] = colours(np.linspace(1, 0, bottom - top)[:, None])
    _write(bar, "evidence", 2, 24, 0.42)
    for value in (0, 0.5, 1):
        _write(bar, f"{value:g}", 30, round(bottom + (top - bottom) * value) + 5)
    return bar


def _write(picture: np.ndarray, text: str, x: int, y: int, size: float = 0.5) -> None:
    cv2.putText(picture, text, (x, y), cv2.FONT_HERSHEY_SIMPLEX, size, _WHITE, 1, cv2.LINE_AA)
