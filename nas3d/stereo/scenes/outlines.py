"""The outlines of things in procedural scenes: square masks from 0 to 1."""

from __future__ import annotations

import math

import cv2
import numpy as np

from nas3d.stereo.scenes.textures import smooth_noise


def standing_outline(rng: np.random.Generator, radius: int) -> np.ndarray:
    """Something that reaches the mask's last row: a post, a fence, or a body such as a car's."""
    side = 2 * radius + 1
    mask = np.zeros((side, side), np.uint8)
    kind = rng.choice(("post", "fence", "body"), p=(0.4, 0.1, 0.5))
    if kind == "body":
        tall = rng.uniform(0.4, 1)
        roof = np.sort(rng.uniform(0.05, 0.95, 4))
        xs = [0.04, 0.02, *roof, 0.98, 0.96]
        ys = 1 - tall * np.array([0, 0.5, 0.6, 1, 1, 0.6, 0.5, 0]) * rng.uniform(0.8, 1, 8)
        points = np.rint(16 * (side - 1) * np.column_stack([xs, ys])).astype(np.int32)
        cv2.fillPoly(mask, [points], 255, cv2.LINE_AA, 4)
    else:
        thickness, lean = int(rng.integers(1, 4 + radius // 10)), round(rng.normal(0, radius / 30))
        gap = side if kind == "post" else thickness + int(rng.integers(4, 8 + radius // 2))
        for x in range(radius % gap, side, gap):
            cv2.line(mask, (x, side), (x + lean, 2), 255, thickness, cv2.LINE_AA)
        if kind == "fence":
            row = int(rng.integers(2, radius + 3))
            cv2.line(mask, (1, row), (side - 2, row + lean), 255, thickness, cv2.LINE_AA)
        elif rng.random() < 0.5:  # a sign
            sign = random_outline(rng, half := max(2, int(radius * rng.uniform(0.15, 0.4))))
            window = mask[: len(sign), radius - half : radius + half + 1]
            np.maximum(window, (255 * sign).astype(np.uint8), out=window)
    return mask * np.float32(1 / 255)


def random_outline(rng: np.random.Generator, radius: int) -> np.ndarray:
    """A polygon, a blob, a box, bars, a frame, foliage or a grille."""
    side = 2 * radius + 1
    mask = np.zeros((side, side), np.uint8)
    kind = rng.choice(("polygon", "blob", "box", "bars", "frame", "foliage", "grille"),
                      p=(0.19, 0.25, 0.16, 0.21, 0.07, 0.07, 0.05))  # fmt: skip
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

    if kind in ("box", "grille"):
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
    if kind == "grille":
        gaps = rng.uniform(8, 40, 2)
        holes = np.arange(side)[:, None] % gaps < gaps * rng.uniform(0.35, 0.85, 2)
        outline *= 1 - cv2.blur(np.outer(*holes.T).astype(np.float32), (2, 2))
    if kind == "foliage":
        outline *= (4 * smooth_noise(rng, side, side, rng.uniform(6, 20)) + 1.5).clip(0, 1)
    return outline
