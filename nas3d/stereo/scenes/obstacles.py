"""Thin obstacles, put in front of any pair: poles, railings and wires, with exact disparity."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from nas3d.stereo.datasets.pairs import Pair
from nas3d.stereo.scenes.materials import Material


@dataclass(frozen=True)
class Bars:
    """`count` parallel bars `gap` apart, in the left view's pixels. The first is through (x, y)."""

    x: float
    y: float
    width: float
    length: float
    lean: float = 0.0
    """Radians from the vertical."""
    bend: float = 0.0
    """The inverse of a radius, as of a wire that sags."""
    count: int = 1
    gap: float = 1.0

    def cover(self, across: np.ndarray, down: np.ndarray) -> np.ndarray:
        """The share of each pixel that they hide, at these distances from (x, y)."""
        sine, cosine = math.sin(self.lean), math.cos(self.lean)
        along = across * sine + down * cosine
        aside = across * cosine - down * sine + self.bend / 2 * along**2
        aside -= self.gap * np.rint(aside / self.gap).clip(0, self.count - 1)
        inside = np.minimum(self.width / 2 - abs(aside), self.length / 2 - abs(along))
        return (inside + 0.5).clip(0, min(1, self.width))


def with_obstacles(
    rng: np.random.Generator, pair: Pair, textures: Sequence[np.ndarray], max_disparity: float
) -> Pair:
    """`pair` behind a few obstacles of every kind."""
    height, width = pair.disparity.shape
    for _ in range(rng.integers(1, 5)):
        x, y = rng.uniform(0.1, 1) * width, rng.uniform(0.1, 0.9) * height
        bars = Bars(x, y, 1.3 * 8 ** rng.random(), height * 0.3 * 8 ** rng.random())
        kind = rng.choice(("pole", "stick", "wire", "railing"), p=(0.52, 0.28, 0.13, 0.07))
        bars = replace(bars, lean=rng.normal(0, 0.1 if kind in ("pole", "railing") else 0.6))
        if kind == "wire":
            bars = replace(bars, width=rng.uniform(1, 3), bend=rng.normal(0, 0.004))
        elif kind == "railing":
            count, gap = int(rng.integers(3, 14)), bars.width + rng.uniform(6, 40)
            bars = replace(bars, x=x - count * gap / 2, count=count, gap=gap)
        pair = behind_bars(rng, pair, bars, textures, max_disparity)
    return pair


def behind_bars(
    rng: np.random.Generator,
    pair: Pair,
    bars: Bars,
    textures: Sequence[np.ndarray],
    max_disparity: float,
) -> Pair:
    """`pair` with `bars` nearer than all that they cross; as it is, if there is no room there."""
    height, width = pair.disparity.shape
    across = np.arange(width, dtype=np.float32)[None] - np.float32(bars.x)
    down = np.arange(height, dtype=np.float32)[:, None] - np.float32(bars.y)
    cover = bars.cover(across, down)
    per_column, per_row = (rng.normal(0, 0.025, 2) * (rng.random() < 0.6)).tolist()
    rise = per_column * across + per_row * down
    crossed = cv2.dilate((cover > 0).astype(np.uint8), np.ones((1, 17), np.uint8)) > 0
    crossed &= np.isfinite(pair.disparity)
    if not crossed.any():
        return pair
    least = max(float((pair.disparity - rise)[crossed].max()), -float(rise[crossed].min())) + 2
    most = max_disparity - float(rise[crossed].max())
    if least > most:
        return pair
    d = least + min(most - least, 60) * rng.random() ** 1.5

    seen_right = (across + d + per_row * down) / (1 - per_column)
    covers = cover, bars.cover(seen_right, down)
    palette = rng.uniform(10, 245, (1, 1)) + rng.normal(0, 12, (1, 3))
    material = Material(rng, textures, palette, shiny=False, plain_share=0.6)
    views = []
    for view, columns in enumerate((np.broadcast_to(across, cover.shape), seen_right)):
        x, y, wide, tall = cv2.boundingRect((covers[view] > 0).astype(np.uint8))
        box, pixels = np.s_[y : y + tall, x : x + wide], pair[:2][view].astype(np.uint8)
        if wide:
            look, share = material.look(columns[box], down[y : y + tall], view), covers[view][box]
            pixels[box] = cv2.blendLinear(look, pixels[box], share, 1 - share)
        views.append(pixels)

    front, visible = cover > 0.5, pair.visible
    truth = np.where(front, d + rise, pair.disparity).astype(np.float32)
    if visible is not None:
        match = np.rint(np.arange(width) - np.nan_to_num(truth)).astype(int)
        hidden = np.take_along_axis(covers[1], match.clip(0, width - 1), axis=1) > 0.5
        visible = np.where(front, match >= 0, visible & ~hidden)
    return Pair(views[0], views[1], truth, visible)
