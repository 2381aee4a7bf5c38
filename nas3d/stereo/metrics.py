"""Errors of a disparity map."""

from __future__ import annotations

import cv2
import numpy as np

THIN_WIDTH_PX, THIN_NEARER_PX = 13, 3


def disparity_errors(disparity: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Mean error in pixels (`epe`) and outlier percentages, where `truth` is known."""
    known = np.isfinite(truth)
    error = np.nan_to_num(np.abs(disparity[known] - truth[known]), nan=1e3, posinf=1e3)
    return {
        "epe": float(error.mean()),
        "bad1": float(100 * (error > 1).mean()),
        "bad2": float(100 * (error > 2).mean()),
        "d1": float(100 * ((error > 3) & (error > 0.05 * truth[known])).mean()),
    }


def seen_from_both(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Where the right view's true disparity confirms the left view's within a pixel."""
    columns = np.rint(np.arange(left.shape[1]) - np.nan_to_num(left)).astype(int)
    confirmed = np.take_along_axis(right, columns.clip(0, left.shape[1] - 1), axis=1)
    return (columns >= 0) & (np.abs(confirmed - left) <= 1)


def thin_structures(truth: np.ndarray) -> np.ndarray:
    """Pixels of things narrower than `THIN_WIDTH_PX`, and nearer than what is on both sides."""
    known, window = np.isfinite(truth), np.ones((1, THIN_WIDTH_PX), np.uint8)
    filled = np.where(known, truth, 1e4).astype(np.float32)
    return known & (filled - cv2.morphologyEx(filled, cv2.MORPH_OPEN, window) > THIN_NEARER_PX)
