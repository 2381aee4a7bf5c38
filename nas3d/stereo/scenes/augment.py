"""Random crops of real pairs, and the faults of real cameras."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import cv2
import numpy as np

from nas3d.stereo.datasets.pairs import Pair
from nas3d.stereo.scenes.textures import smooth_noise

Geometry = Literal["varied", "flipped", "kept"]


def random_crop(
    rng: np.random.Generator,
    pair: Pair,
    size: Sequence[int],
    max_disparity: float,
    geometry: Geometry = "varied",
) -> Pair:
    """A window of `pair`: as it is if `geometry` is "kept", and maybe upturned if "flipped".

    If "varied", it is also rescaled, and its right view sheared and shifted to new disparities.
    """
    varied = geometry == "varied"
    height, width = size
    known = pair.disparity[::4, ::4]
    known = known[np.isfinite(known)]
    far, near = np.percentile(known, (2, 98)) if known.size else (0, 0)
    zoom = math.exp(rng.uniform(-0.4, 0.3)) * min(1, max_disparity / max(near - far, 1))
    rows, columns = pair.disparity.shape
    zoom = max(zoom if varied else 1.0, height / rows, width / columns)
    left, top = (
        rng.uniform(0, max(0, n * zoom - m)) for n, m in ((columns, width), (rows, height))
    )
    upright = geometry == "kept" or rng.random() < 0.7
    left, top = (left, top) if varied else (round(left), round(top))
    window = np.array(
        [[zoom, 0, -left], [0, zoom, -top] if upright else [0, -zoom, top + height - 1]]
    )

    truth = zoom * cv2.warpAffine(
        pair.disparity, window, (width, height), flags=cv2.INTER_NEAREST, borderValue=(math.nan,)
    )
    shear = rng.normal(0, 0.06) if varied and rng.random() < 0.5 else 0
    truth += shear * np.arange(height, dtype=np.float32)[:, None]
    shift = 0.0
    if varied and np.isfinite(truth).any():
        low, high = np.nanmin(truth), np.nanmax(truth)
        shift = float(rng.random() ** 2 * max(0, max_disparity - (high - low)) - low)
    truth += shift
    truth[truth > max_disparity] = np.nan
    moved = window - np.outer((1, 0), shear * window[1] + (0, 0, shift))
    views = [
        cv2.warpAffine(view, matrix, (width, height), borderMode=cv2.BORDER_REPLICATE)
        for view, matrix in ((pair.left, window), (pair.right, moved))
    ]
    return Pair(views[0], views[1], truth.astype(np.float32))


def blinded(rng: np.random.Generator, pair: Pair) -> Pair:
    """`pair` with no evidence left: one view or both show a cap, or a wall with no marks."""
    blank = np.full_like(pair.left, rng.choice((0, 255, int(rng.integers(256)))))
    left, right = [(blank, blank), (pair.left, blank), (blank, pair.right)][
        rng.choice(3, p=(0.7, 0.15, 0.15))
    ]
    return pair._replace(left=left, right=right)


def random_light(rng: np.random.Generator) -> float:
    """Mostly 1, but now and then so much that the camera clips, or so little that it starves."""
    return rng.choice((1, rng.uniform(2, 6), rng.uniform(0.1, 0.4)), p=(0.86, 0.06, 0.08))


def photograph(rng: np.random.Generator, pair: Pair, light: float = 1.0) -> Pair:
    """`pair` through two slightly different cameras: exposure, shading, blur, noise, alignment."""
    height, width = pair.disparity.shape
    exposure, blur = light * (1.6 - 1.35 * rng.beta(3, 3.5)), rng.uniform(0.2, 0.8)
    noise, mismatch = math.exp(rng.uniform(-1, 1.5)), rng.choice((0.01, 0.04, 0.12))
    black = 60 * rng.random() ** 3  # with a high exposure, both ends of the range clip
    saturation = 0 if rng.random() < 0.12 else rng.uniform(0.4, 1.2)
    colours = saturation * np.eye(3) + (1 - saturation) / 3
    smear = rng.uniform(0.5, 0.9) if rng.random() < 0.5 else 0
    views = []
    for index, view in enumerate((pair.left, pair.right)):
        gains = exposure * np.exp(mismatch * (rng.normal() + rng.normal(0, 0.3, (3, 1))))
        offset = np.full((3, 1), rng.normal(-black * exposure, 40 * mismatch))
        pixels = cv2.transform(view.astype(np.float32), np.hstack([gains * colours, offset]))
        shading = 1 + 0.5 * float(mismatch) * smooth_noise(rng, height, width, 100)
        pixels *= cv2.merge([shading] * 3)
        if index and rng.random() < 0.4:
            roll = rng.normal(0, 0.4 / width)
            drift = np.array([[1, 0, 0], [roll, 1, rng.normal(0, 0.3) - roll * width / 2]])
            pixels = cv2.warpAffine(pixels, drift, (width, height), borderMode=cv2.BORDER_REPLICATE)
        pixels = cv2.GaussianBlur(pixels, (5, 5), blur * math.exp(rng.normal(0, 0.15)))
        grain = _grain(rng, (height, width, 3 if saturation else 1), noise, smear)
        views.append((pixels + grain + 0.5).clip(0, 255).astype(np.uint8))
    return pair._replace(left=views[0], right=views[1])


def _grain(
    rng: np.random.Generator, shape: Sequence[int], deviation: float, smear: float
) -> np.ndarray:
    """A sensor's noise. Demosaicing and compression `smear` it over neighbouring pixels."""
    steps = np.frombuffer(rng.bytes(math.prod(shape)), np.int8).reshape(shape)
    grain = steps * np.float32(deviation / 74)  # the deviation of a random byte
    return 2 * smear * cv2.GaussianBlur(grain, (3, 3), smear).reshape(shape) if smear else grain


def side_by_side(first: Pair, second: Pair) -> Pair:
    """Two pairs as one. What the second's right view cannot hold has no truth."""
    beyond = second.disparity > np.arange(second.disparity.shape[1])
    second = second._replace(disparity=np.where(beyond, np.nan, second.disparity))
    return Pair(*(np.hstack(both) for both in zip(first[:3], second[:3], strict=True)))


def rescaled(pair: Pair, height: int, width: int) -> Pair:
    """`pair` at another size. Disparity scales with the width alone."""
    ratio = width / pair.disparity.shape[1]
    method = cv2.INTER_LINEAR if ratio > 1 else cv2.INTER_AREA
    left, right = (cv2.resize(view, (width, height), interpolation=method) for view in pair[:2])
    truth = cv2.resize(pair.disparity, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
    return Pair(left, right, truth * ratio)
