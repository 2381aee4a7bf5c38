"""Finds a rig's faults from corners matched in two dimensions, without the network."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from nas3d.stereo.camera.calibration import Rig

_WIDEST = 1280
_CORNERS = 700
_LEAST_MATCHES = 15
_ROWS_OFF = 2.0  # in pixels of the views
_ROWS_HARMFUL = 1.0  # in pixels of the graph
_VISIBLE_PX = 0.4
_CONSENSUS = 0.75
_MOST_CORRECTED = 5.0  # pixels, in views of up to 480 rows
_TOO_NEAR_SHARE = 0.05


class Finding(NamedTuple):
    kind: str
    """unknown, same, swapped, drift, rows or near"""
    message: str
    fatal: bool
    drift: np.ndarray | None = None
    """If it can be corrected, how much lower the right view is: per x, per y, and at 0, 0."""


def check_views(views: Sequence[np.ndarray], shrink: float, max_disparity: int) -> Finding | None:
    """`shrink` is the scale at which a graph with that `max_disparity` sees the views."""
    if np.array_equal(views[0], views[1]) and views[0].std() > 0:
        return Finding(
            "same", "the left and right views are the same image: give each camera's", True
        )
    height, width = views[0].shape[:2]
    points, moves = _matches(views)
    if len(points) < _LEAST_MATCHES:
        message = (
            "the views have too little in common to check their order and rectification: "
            "point the cameras at a textured scene"
        )
        return Finding("unknown", message, False)
    disparities, (rows, drift) = (
        -moves[:, 0],
        _rows_off(points + moves, moves[:, 1], (width, height)),
    )
    behind = (disparities < -1).sum()
    if behind >= _LEAST_MATCHES / 2 and behind > 2 * (disparities > 1).sum():
        message = (
            f"the left and right views seem swapped: {behind} of {len(points)} matched corners "
            "shift the wrong way. Give the left view first; if it is, the pair needs rectification"
        )
        return Finding("swapped", message, True)
    if drift is not None and _VISIBLE_PX <= rows <= _MOST_CORRECTED * max(1, height / 480):
        message = (
            f"the views' rows are {rows:.1f} px out of line, and are corrected: calibrate again"
        )
        return Finding("drift", message if rows >= _ROWS_HARMFUL else "", False, drift)
    if rows >= _ROWS_OFF:
        message = (
            f"the views' rows are {rows:.1f} px out of line, so they need rectification: give "
            "--calib with the lenses and their pose, or calibrate again. If the views were "
            "rectified already, pass --rectified"
        )
        return Finding("rows", message, rows * shrink >= _ROWS_HARMFUL)
    needed = np.sort(disparities)[-max(8, int(_TOO_NEAR_SHARE * len(points)))] * shrink
    if needed > max_disparity:
        message = (
            f"the scene is nearer than this bundle can see: it has disparities of {needed:.0f} px, "
            f"and the bundle stops at {max_disparity}. Depth is wrong there: move back, or extract "
            f"with --max-disparity {32 * math.ceil(1.15 * needed / 32)}"
        )
        return Finding("near", message, False)
    return None


def rectified_already(views: Sequence[np.ndarray], rig: Rig) -> bool:
    """Whether the rows of `views` agree as they are, where `rig` says that they should not."""
    points, moves = _matches(views)
    if len(points) < _LEAST_MATCHES:
        return False
    after = rig.rectify_points(points + moves, 1)[:, 1] - rig.rectify_points(points, 0)[:, 1]
    change = np.abs(after - moves[:, 1])
    telling = change >= max(np.median(change), _VISIBLE_PX)
    if telling.sum() < _LEAST_MATCHES / 2:
        return False
    before, after = (np.median(np.abs(drops[telling])) for drops in (moves[:, 1], after))
    return bool(before < _ROWS_HARMFUL and 2 * before < after)


def _rows_off(
    points: np.ndarray, drops: np.ndarray, size: Sequence[int]
) -> tuple[float, np.ndarray | None]:
    """How far a shift, a roll and a zoom put the worse quarter of the corners out of line.

    Also that drift itself, if it explains the corners closely and they span the view.
    """
    terms = np.column_stack([points / size, np.ones(len(points))])
    fitted = np.full(len(drops), np.median(drops))
    for _ in range(12):
        weights = 1 / np.maximum(np.abs(drops - fitted), 0.3)[:, None] ** 0.75
        drift = np.linalg.lstsq(terms * weights, drops * weights[:, 0], rcond=None)[0]
        fitted = terms @ drift
    misses = np.abs(drops - fitted)
    agreeing = misses < _ROWS_HARMFUL
    if not agreeing.any():
        return float(np.median(np.abs(drops))), None
    rows = float(np.quantile(np.abs(fitted[agreeing]), 0.75))
    if rows >= _ROWS_OFF and (np.abs(drops) < _ROWS_HARMFUL).sum() >= _CONSENSUS * agreeing.sum():
        return 0.0, None  # rows in line explain about as many matches, and the rest are mistakes
    close = agreeing.mean() >= _CONSENSUS and np.median(misses) < rows / 2
    spanning = agreeing.sum() >= 2 * _LEAST_MATCHES and terms[agreeing, :2].std(0).min() > 0.12
    return rows, drift / (*size, 1) if close and spanning else None


def _matches(views: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Corners of the left view, and how far each moves into the right one."""
    scale = min(1, _WIDEST / max(views[0].shape))
    size = [max(1, round(side * scale)) for side in views[0].shape[1::-1]]
    greys, corners, descriptors = [], [], []
    describer = cv2.ORB.create(edgeThreshold=8, patchSize=21)
    for view in views:
        grey = cv2.resize(
            cv2.cvtColor(view, cv2.COLOR_RGB2GRAY), size, interpolation=cv2.INTER_AREA
        )
        greys.append(cv2.normalize(grey, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U))
        found = cv2.goodFeaturesToTrack(greys[-1], _CORNERS, 0.003, max(3, max(size) / 100))
        upright = (
            []
            if found is None
            else [cv2.KeyPoint(x, y, 21, 0) for x, y in found.reshape(-1, 2).tolist()]
        )
        kept, described = describer.compute(greys[-1], upright)
        if len(kept) < _LEAST_MATCHES:
            return np.empty((0, 2)), np.empty((0, 2))
        corners.append(np.array([corner.pt for corner in kept], np.float32))
        descriptors.append(described)
    ranked = cv2.BFMatcher(cv2.NORM_HAMMING).knnMatch(descriptors[0], descriptors[1], k=2)
    clear = [best for best, second in ranked if best.distance < min(0.7 * second.distance, 45)]
    if not clear:
        return np.empty((0, 2)), np.empty((0, 2))
    left, right = corners[0][[m.queryIdx for m in clear]], corners[1][[m.trainIdx for m in clear]]
    exact, tracked, _ = cv2.calcOpticalFlowPyrLK(
        *greys, left, right.copy(), winSize=(11, 11), maxLevel=0, flags=cv2.OPTFLOW_USE_INITIAL_FLOW
    )  # type: ignore[call-overload]
    good = tracked.ravel().astype(bool) & (np.abs(exact - right).max(1) < 2)
    return left[good] / scale, (exact - left)[good] / scale
