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

from nas3d.datasets.stereo_pairs import Pair
from nas3d.datasets.textures import smooth_noise
from nas3d.runtime.stereo_metrics import seen_from_both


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
    """A background, often a floor and a wall, and a clutter of shapes."""
    height, width = size
    canvas = _Canvas(rng, textures, height, width)
    reach = max_disparity * rng.uniform(0.3, 1)
    far = reach * 0.6 * rng.random() ** 1.5
    tilt = rng.normal(0, 0.05, 2)
    tilt *= min(1, far / (abs(tilt) @ (width / 2, height / 2) + 1e-6))
    canvas.paint(_Plane(width / 2, height / 2, far, *tilt))
    if rng.random() < 0.6:  # a floor, now and then a ceiling
        slope = rng.uniform(0.05, 0.45) * (1 if rng.random() < 0.9 else -1)
        horizon = height * rng.uniform(-0.2, 0.8)
        slope = min(slope, (max_disparity - far) / (height - horizon))
        canvas.paint(_Plane(width / 2, horizon, far, rng.normal(0, 0.015), slope))
    if rng.random() < 0.3:
        slope = rng.uniform(0.03, 0.3) * rng.choice((-1, 1))
        canvas.paint(_Plane(width * rng.random(), height / 2, far, slope, rng.normal(0, 0.01)))

    d, ground = far, canvas.depth[0].copy()
    for _ in range(round(rng.uniform(4, 36) * height * width / (160 * 320))):
        x, y = int(rng.integers(width)), int(rng.integers(height))
        behind = float(ground[y, x])
        if rng.random() < 0.6 or d < behind:
            d = behind + max(reach - behind, 8) * rng.random() ** 2 + 0.5
        d = min(max(d + rng.normal(0, 2), 1), max_disparity - 2)
        tilt = rng.normal(0, rng.choice((0.01, 0.05, 0.15)), 2).clip(-0.4, 0.4)
        radius = 7 * 18 ** (rng.random() ** 0.8)
        canvas.paint(_Plane(x, y, d, *tilt), _outline(rng, int(radius)))

    left, right = canvas.depth
    left[(left < 0) | (left > max_disparity)] = np.nan
    return Pair(canvas.views[0], canvas.views[1], left, seen_from_both(left, right))


class _Canvas:
    def __init__(
        self, rng: np.random.Generator, textures: Sequence[np.ndarray], height: int, width: int
    ) -> None:
        self.rng, self.textures = rng, textures
        self.views = np.zeros((2, height, width, 3), np.uint8)
        self.depth = np.full((2, height, width), -1e3, np.float32)
        self.palette = rng.uniform(30, 225, (4, 1)) + rng.normal(0, rng.uniform(5, 45), (4, 3))

    def paint(self, plane: _Plane, outline: np.ndarray | None = None) -> None:
        """Draw a surface into both views, wherever it is nearer than what they hold."""
        rng = self.rng
        height, width = self.depth.shape[1:]
        radius = width if outline is None else len(outline) // 2
        top, bottom = max(0, int(plane.y) - radius), min(height, int(plane.y) + radius + 1)
        if outline is None:
            top, bottom = 0, height
        rows = np.arange(top, bottom, dtype=np.float32)[:, None] - np.float32(plane.y)
        bulge = min(radius, 60) * rng.uniform(0, 0.06) if rng.random() < 0.5 else 0
        margin = (
            int((radius * (1 + abs(plane.per_row)) + 3 * bulge) / (1 - abs(plane.per_column))) + 2
        )
        relief = smooth_noise(
            rng, bottom - top, 2 * margin + 2, min(radius, 120) * rng.uniform(0.5, 1.5)
        )
        relief *= bulge
        material = _Material(rng, self.textures, self.palette)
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
            np.copyto(depth, d + rise, where=cover > 0.5)
            pixels = self.views[view, top:bottom, start:stop]
            pixels[:] = cv2.blendLinear(material.look(across, rows, view), pixels, cover, 1 - cover)


class _Material:
    """A texture, placed, tinted and sometimes glossy."""

    def __init__(
        self, rng: np.random.Generator, textures: Sequence[np.ndarray], palette: np.ndarray
    ) -> None:
        self.texture = textures[int(rng.integers(len(textures)))]
        angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.7 else 0.0
        zoom = math.exp(rng.uniform(-0.7, 0.5)) * np.exp(rng.normal(0, 0.2, 2))
        turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        origin = rng.random(2) * self.texture.shape[1::-1]
        self.placement = np.column_stack([turn * zoom, origin]).tolist()

        contrast = rng.uniform(0.02, 0.15) if rng.random() < 0.17 else rng.uniform(0.3, 1.2)
        mix = contrast * (np.eye(3)[rng.permutation(3)] + rng.normal(0, 0.08, (3, 3)))
        colour = palette[rng.integers(len(palette))] + rng.normal(0, rng.choice((6, 35)), 3)
        self.tint = np.column_stack([mix, colour.clip(15, 240) - mix.sum(1) * 120])
        self.gloss = rng.uniform(0.03, 0.25) if rng.random() < 0.1 else 0
        self.parallax = rng.uniform(2, 25)

    def look(self, across: np.ndarray, down: np.ndarray, view: int) -> np.ndarray:
        pixels = cv2.transform(self._sample(across, down), self.tint)
        if self.gloss:  # a reflection, which lies farther away than the surface
            mirrored = self._sample(0.4 * (across - view * self.parallax) + 99, 0.4 * down)
            pixels = cv2.addWeighted(pixels, 1, mirrored, self.gloss, -120 * self.gloss)
        return pixels

    def _sample(self, across: np.ndarray, down: np.ndarray) -> np.ndarray:
        x, y = (a * across + (b * down + origin) for a, b, origin in self.placement)
        return cv2.remap(self.texture, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def _outline(rng: np.random.Generator, radius: int) -> np.ndarray:
    """A square mask from 0 to 1: a polygon, a blob, a box, bars, a frame or foliage."""
    side = 2 * radius + 1
    mask = np.zeros((side, side), np.uint8)
    kind = rng.choice(("polygon", "blob", "box", "bars", "frame", "foliage"),
                      p=(0.2, 0.27, 0.15, 0.23, 0.07, 0.08))  # fmt: skip
    angle = rng.uniform(0, np.pi) if rng.random() < 0.6 else rng.normal(0, 0.05)
    turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])

    def placed(points: np.ndarray) -> np.ndarray:  # in sixteenths of a pixel
        return np.rint(16 * radius * (0.97 * points @ turn + 1)).astype(np.int32)

    if kind == "bars":
        thickness = int(rng.integers(1, 4 + radius // 10))
        for offset in rng.uniform(-0.5, 0.5, rng.choice((1, 1, 2, 4))):
            ends = np.array([[offset, -0.8], [offset + rng.normal(0, 0.1), 0.8]])
            cv2.polylines(mask, [placed(ends)], False, 255, thickness, cv2.LINE_AA, 4)
        return mask * np.float32(1 / 255)

    if kind == "box":
        angles, reach = np.pi * np.array([0.25, 0.75, 1.25, 1.75]), np.ones(4)
    elif kind == "polygon":
        angles = np.sort(rng.uniform(0, 2 * np.pi, rng.integers(3, 10)))
        reach = rng.uniform(0.5, 1, len(angles))
    else:
        angles = np.linspace(0, 2 * np.pi, 40, endpoint=False)
        lobes = np.arange(2, 7)[:, None]
        swing = rng.normal(0, rng.uniform(0, 0.4), (5, 1)) / lobes
        reach = np.exp((swing * np.cos(lobes * angles + rng.uniform(0, 7, (5, 1)))).sum(0))
        reach /= reach.max()
    corners = np.column_stack([np.cos(angles) * rng.uniform(0.3, 1), np.sin(angles)])
    points = placed(corners * reach[:, None])
    if kind == "frame":
        cv2.polylines(mask, [points], True, 255, int(rng.integers(2, 9)), cv2.LINE_AA, 4)
    else:
        cv2.fillPoly(mask, [points], 255, cv2.LINE_AA, 4)
    outline = mask * np.float32(1 / 255)
    if kind == "foliage":
        outline *= (4 * smooth_noise(rng, side, side, rng.uniform(6, 20)) + 1.5).clip(0, 1)
    return outline
