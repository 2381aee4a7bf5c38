"""Procedural stereo scenes: layers of textured, gently curved surfaces, with exact disparity.

A layer's texture and outline are fixed in the right view. The left view looks each of its pixels
up at x - disparity, which is exact for any surface.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from nas3d.stereo.datasets.pairs import Pair
from nas3d.stereo.metrics import seen_from_both
from nas3d.stereo.scenes.materials import Material
from nas3d.stereo.scenes.outlines import random_outline, standing_outline
from nas3d.stereo.scenes.textures import smooth_noise

_MOST_RADIUS = 260


class _Plane(NamedTuple):
    """Disparity `d` at the left view's (x, y), and its change per column and per row."""

    x: float
    y: float
    d: float
    per_column: float
    per_row: float


def render_scene(
    rng: np.random.Generator,
    textures: Sequence[np.ndarray],
    size: Sequence[int],
    max_disparity: float,
) -> Pair:
    """A background, often a floor and walls with things standing on it, and a clutter of shapes."""
    height, width = size
    canvas = _Canvas(rng, textures, height, width)
    reach = max_disparity * rng.uniform(0.35, 1) ** 1.7
    far = reach * 0.6 * rng.random() ** 2
    tilt = rng.normal(0, 0.05, 2)
    tilt *= min(1, far / float(abs(tilt) @ (width / 2, height / 2) + 1e-6))
    canvas.paint(_Plane(width / 2, height / 2, far, *tilt))
    for _ in range(rng.choice(3, p=(0.6, 0.3, 0.1))):
        slope = rng.uniform(0.03, 0.3) * int(rng.choice((-1, 1)))
        slope *= min(1, 2.5 * reach / (0.3 * width))
        canvas.paint(_Plane(width * rng.random(), height / 2, far, slope, rng.normal(0, 0.01)))
    scale = rng.uniform(1.4, 3.5) if rng.random() < 0.45 else 1  # a few things fill the view
    crowd = height * width / (160 * 320) / scale**1.7
    floor, horizon = None, height * rng.uniform(-0.2, 0.7)
    if rng.random() < 0.65:  # a floor, now and then a ceiling
        # Its slope is the baseline over the camera's height, which is steep on a small robot.
        slope = rng.uniform(*((0.05, 0.45) if rng.random() < 0.8 else (0.45, 1.0)))
        slope *= 1 if rng.random() < 0.9 else -1
        slope = min(slope, (max_disparity - far) / (height - horizon))
        floor = _Plane(width / 2, horizon, far, rng.normal(0, 0.015), slope)
        canvas.paint(floor)
    if rng.random() < 0.2:
        canvas.open_sky(horizon * rng.uniform(0.6, 1))
    if floor and floor.per_row > 0 and rng.random() < 0.5:
        for _ in range(round(rng.uniform(1, 6) * crowd)):
            _stand(canvas, floor, max_disparity)
        crowd *= 0.7 * rng.random()

    d, ground = far, canvas.depth[0].copy()
    for _ in range(round(rng.uniform(4, 34) * crowd)):
        x, y = int(rng.integers(width)), int(rng.integers(height))
        behind = float(ground[y, x])
        if rng.random() < 0.6 or d < behind:
            d = behind + max(reach - behind, 8) * rng.random() ** 2 + 0.5
        d = min(max(d + rng.normal(0, 2), 1), max_disparity - 2)
        tilt = rng.normal(0, rng.choice((0.01, 0.05, 0.15)), 2).clip(-0.4, 0.4)
        radius = min(7 * scale * 19 ** (rng.random() ** 0.85), _MOST_RADIUS)
        canvas.paint(_Plane(x, y, d, *tilt), random_outline(rng, int(radius)))

    left, right = canvas.depth
    left[(left < 0) | (left > max_disparity)] = np.nan
    return Pair(canvas.views[0], canvas.views[1], left, seen_from_both(left, right))


def _stand(canvas: _Canvas, floor: _Plane, max_disparity: float) -> None:
    """Put something upright on the floor: the nearer, the larger."""
    rng, (height, width) = canvas.rng, canvas.depth.shape[1:]
    x, below = rng.uniform(0, width), (1.1 * height - floor.y) * rng.random() ** 1.3
    d = min(floor.d + floor.per_column * (x - floor.x) + floor.per_row * below, max_disparity - 2)
    radius = int(np.clip((below + 15) * rng.uniform(0.3, 1.1), 7, _MOST_RADIUS))
    plane = _Plane(x, floor.y + below - radius, d, rng.normal(0, 0.06), rng.uniform(0, 0.03))
    canvas.paint(plane, standing_outline(rng, radius))


class _Canvas:
    def __init__(
        self, rng: np.random.Generator, textures: Sequence[np.ndarray], height: int, width: int
    ) -> None:
        self.rng, self.textures = rng, textures
        self.views = np.zeros((2, height, width, 3), np.uint8)
        self.depth = np.full((2, height, width), -1e3, np.float32)
        self.palette = rng.uniform(30, 225, (4, 1)) + rng.normal(0, rng.uniform(5, 45), (4, 3))
        self.shiny_share = 0.6 * rng.random() ** 3
        self.plain_share = 0.65 if rng.random() < 0.25 else 0.15  # a bare room, now and then

    def open_sky(self, horizon: float) -> None:
        """Above a skyline, replace all that is painted by a sky: smooth, and often burnt out."""
        rng, (height, width) = self.rng, self.depth.shape[1:]
        skyline = horizon + height * 0.15 * smooth_noise(rng, 1, width, 8 * 30 ** rng.random())[0]
        if rng.random() < 0.5:  # roofs
            skyline = 24 * np.rint(skyline / 24)
        haze = rng.uniform(0, 12) * smooth_noise(rng, height, width, rng.uniform(40, 300))
        colour = rng.uniform(150, 330) - rng.random() * np.array([70, 40, 0])
        sky = (colour + haze[..., None]).clip(0, 255).astype(np.uint8)
        columns, rows = np.arange(width), np.arange(height)[:, None]
        for view, shift in enumerate((self.depth[0], 0)):
            above = rows < np.interp(columns - shift, columns, skyline)
            np.copyto(self.views[view], sky, where=above[..., None])
            self.depth[view][above] = 0

    def paint(self, plane: _Plane, outline: np.ndarray | None = None) -> None:
        """Draw a surface into both views, wherever it is nearer than what they hold."""
        rng = self.rng
        height, width = self.depth.shape[1:]
        radius = width if outline is None else len(outline) // 2
        top, bottom = max(0, int(plane.y) - radius), min(height, int(plane.y) + radius + 1)
        if outline is None:
            top, bottom = 0, height
        if top >= bottom:
            return
        rows = np.arange(top, bottom, dtype=np.float32)[:, None] - np.float32(plane.y)
        bulge = min(radius, 60) * rng.uniform(0, 0.06) if rng.random() < 0.5 else 0
        margin = (
            int((radius * (1 + abs(plane.per_row)) + 3 * bulge) / (1 - abs(plane.per_column))) + 2
        )
        relief = smooth_noise(
            rng, bottom - top, 2 * margin + 2, min(radius, 120) * rng.uniform(0.5, 1.5)
        )
        relief *= bulge
        if outline is not None and rng.random() < 0.35:  # rounded, like a ball or a pipe
            sideways = np.arange(-margin, margin + 2, dtype=np.float32)
            flat = int(rng.integers(3))
            away = (flat != 1) * sideways**2 + (flat != 2) * rows**2
            relief -= min(5, 0.1 * radius) * rng.random() * np.minimum(away / radius**2, 1)
        shiny = rng.random() < self.shiny_share * (0.4 if outline is None else 1)
        material = Material(rng, self.textures, self.palette, shiny, self.plain_share)
        _, _, d, per_column, per_row = map(float, plane)

        for view, centre in enumerate((float(plane.x), float(plane.x) - d)):
            first = math.floor(centre) - margin
            start, stop = max(0, first), min(width, first + relief.shape[1])
            if start >= stop:
                continue
            columns = np.arange(start, stop, dtype=np.float32) - centre
            rise = per_column * columns + per_row * rows + relief[:, start - first : stop - first]
            if view == 0:
                across = columns - rise
            else:  # the relief is a little displaced here, which only moves where surfaces meet
                rise /= 1 - per_column
                across = np.broadcast_to(columns, rise.shape)
            depth = self.depth[view, top:bottom, start:stop]
            cover = (d + rise > depth).astype(np.float32)
            if outline is not None:
                down = np.repeat(rows + radius, stop - start, axis=1)
                cover *= cv2.remap(outline, across + radius, down, cv2.INTER_LINEAR)
            x, y, wide, tall = cv2.boundingRect((cover > 0).view(np.uint8))
            if not wide:
                continue
            np.copyto(depth, d + rise, where=cover > 0.5)
            box = np.s_[y : y + tall, x : x + wide]
            pixels, share = self.views[view, top:bottom, start:stop][box], cover[box]
            look = material.look(across[box], rows[y : y + tall], view)
            pixels[:] = cv2.blendLinear(look, pixels, share, 1 - share)
