"""Textures for procedural scenes: photographs that come with scikit-image, and drawn patterns."""

from __future__ import annotations

from functools import cache

import cv2
import numpy as np

from nas3d.stereo.datasets.bundled import photographs

_SIZE = 384


@cache
def built_in_textures() -> tuple[np.ndarray, ...]:
    """(H, W, 3) uint8 images, the same on every call."""
    rng = np.random.default_rng(0)
    textures = []
    for photograph in photographs():
        textures += [photograph, cv2.pyrDown(photograph)]
    for pattern, count in ((_noise, 10), (_dead_leaves, 10), (_lattice, 6)):
        textures += [pattern(rng) for _ in range(count)]
    return tuple(textures)


@cache
def patches() -> tuple[np.ndarray, ...]:
    """(H, W) masks from 0 to 1, for shadows and paint: soft shading, sharp blots, and boxes."""
    rng, masks = np.random.default_rng(1), []
    for sharpness in np.geomspace(0.3, 30, 16).tolist():
        hills = smooth_noise(rng, _SIZE, _SIZE, rng.uniform(25, 110))
        hills += rng.uniform(0, 0.4) * smooth_noise(rng, _SIZE, _SIZE, rng.uniform(4, 16))
        masks.append((sharpness * (hills - rng.uniform(0, 0.6)) + 0.5).clip(0, 1))
    for count in range(4, 44, 4):
        mask = np.zeros((_SIZE, _SIZE), np.float32)
        for _ in range(count):
            x, y, wide, tall = *rng.integers(_SIZE, size=2), *(3 * 45 ** rng.random(2)).astype(int)
            mask[y : y + tall, x : x + wide] = 1
        masks.append(cv2.GaussianBlur(mask, (3, 3), 0.6))
    return tuple(masks)


def smooth_noise(rng: np.random.Generator, height: int, width: int, cell: float) -> np.ndarray:
    """Hills and hollows about `cell` pixels across, with a deviation near 1."""
    grid = rng.standard_normal((int(height / cell) + 2, int(width / cell) + 2), np.float32)
    return cv2.resize(grid, (width, height), interpolation=cv2.INTER_CUBIC)


def _noise(rng: np.random.Generator) -> np.ndarray:
    roughness = rng.uniform(0, 0.8)
    total = np.zeros((_SIZE, _SIZE, 3), np.float32)
    for cell in 1.5 * 2 ** np.arange(6):
        tint = (1 + 0.4 * rng.standard_normal(3)) * cell**roughness
        total += smooth_noise(rng, _SIZE, _SIZE, cell)[..., None] * tint.astype(np.float32)
    return (128 + 40 * total / total.std()).clip(0, 255).astype(np.uint8)


def _dead_leaves(rng: np.random.Generator) -> np.ndarray:
    """Overlapping discs or boxes, whose sizes follow a power law as in natural images."""
    image = np.full((_SIZE, _SIZE, 3), 128, np.uint8)
    count, least, boxes = int(rng.integers(200, 2500)), rng.uniform(2, 7), rng.random() < 0.4
    radii = np.minimum(least / np.sqrt(rng.random(count) + 1e-4), 100).astype(int)
    colours = rng.uniform(20, 235, (count, 1)) + rng.normal(0, rng.uniform(5, 45), (count, 3))
    places = rng.integers(_SIZE, size=(count, 2))
    for radius, colour, (x, y) in zip(
        radii.tolist(), colours.tolist(), places.tolist(), strict=True
    ):
        if boxes:
            cv2.rectangle(
                image, (x - radius, y - radius // 2), (x + radius, y + radius), colour, -1
            )
        else:
            cv2.circle(image, (x, y), radius, colour, -1, cv2.LINE_AA)
    return cv2.addWeighted(cv2.GaussianBlur(image, (3, 3), 0.6), 0.88, _noise(rng), 0.12, 0)


def _lattice(rng: np.random.Generator) -> np.ndarray:
    """Stripes or tiles, which match in more than one place."""
    waves = np.sin(np.arange(_SIZE) * 2 * np.pi / rng.uniform(7, 40, (2, 1))) + rng.uniform(0, 0.8)
    across, down = (waves * 3).clip(-1, 1)
    pattern = np.minimum(across[None], down[:, None] if rng.random() < 0.6 else 1)
    return (100 + 75 * pattern[..., None] + 0.2 * _noise(rng)).astype(np.uint8)
