"""What mean error hides and a robot runs into: thin obstacles; dim, clipped and blank frames."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from enum import IntEnum

import cv2
import numpy as np

from nas3d.stereo.datasets.pairs import Pair
from nas3d.stereo.metrics import disparity_errors, thin_structures
from nas3d.stereo.prediction import MIN_CONFIDENCE
from nas3d.stereo.scenes.augment import photograph, rescaled
from nas3d.stereo.scenes.obstacles import Bars, behind_bars, with_obstacles

_POLE_WIDTHS_PX = (3, 3, 6)
_CLIPPING_GAIN = 5
_DIM_LIGHT = 0.5
_GROSS_PX = 8


class Hazard(IntEnum):
    NONE = 0
    THIN = 1
    CLIPPED = 2
    BLANK = 3
    DIM = 4


def hazard_pairs(
    rng: np.random.Generator,
    pairs: Sequence[Pair],
    textures: Sequence[np.ndarray],
    max_disparity: float,
) -> Iterator[tuple[Hazard, Pair]]:
    """Each of `pairs` behind obstacles and in dim light, every third overexposed, and blanks."""
    for index, plain in enumerate(pairs):
        height, width = plain.disparity.shape
        pair = with_obstacles(
            rng, plain._replace(visible=np.isfinite(plain.scored)), textures, max_disparity
        )
        for pole_width in _POLE_WIDTHS_PX:
            pole = Bars(rng.uniform(0.3, 0.9) * width, height / 2, pole_width, 2 * height)
            pole = replace(pole, lean=rng.normal(0, 0.08))
            pair = behind_bars(rng, pair, pole, textures, max_disparity)
        yield Hazard.THIN, pair
        yield Hazard.DIM, _large_and_dim(rng, plain, max_disparity)
        if index % 3 == 0:
            left, right = (cv2.convertScaleAbs(view, alpha=_CLIPPING_GAIN) for view in plain[:2])
            yield Hazard.CLIPPED, plain._replace(left=left, right=right)
    size = [max(32, side // 2) for side in pairs[0].disparity.shape]
    for grey in (0, 128, 255):
        view = np.full((*size, 3), grey, np.uint8)
        yield Hazard.BLANK, Pair(view, view, np.full(size, np.nan, np.float32))


def _large_and_dim(rng: np.random.Generator, pair: Pair, max_disparity: float) -> Pair:
    """The middle of `pair`, enlarged and underexposed, as a larger camera sees a plain room."""
    height, width = pair.disparity.shape
    rows, columns = (slice(n // 6, n - n // 6) for n in (height, width))
    middle = Pair(*(image[rows, columns] for image in (pair.left, pair.right, pair.scored)))
    large = rescaled(middle, height, width)
    truth = large.disparity
    truth[(truth > np.arange(width)) | (truth > max_disparity)] = np.nan
    return photograph(rng, large, _DIM_LIGHT)


def validation_metrics(
    results: Iterable[tuple[Hazard, np.ndarray, np.ndarray, np.ndarray]],
) -> dict[str, float]:
    """Errors on the plain pairs, and percentages for the hazards that `results` include.

    Each result is a pair's hazard, and its (H, W) disparity, confidence and truth.
    """
    errors, hits = [], dict[str, list[np.ndarray]]()
    for hazard, disparity, confidence, truth in results:
        trusted, error = confidence >= MIN_CONFIDENCE, abs(disparity - truth)
        known = np.isfinite(truth)
        if hazard == Hazard.NONE:
            errors.append(disparity_errors(disparity, truth))
        name, counted = {
            Hazard.NONE: ("trusted", trusted[known]),
            Hazard.THIN: ("thin", (trusted & (error <= 2))[thin_structures(truth)]),
            Hazard.CLIPPED: ("clipped", (trusted & (error > _GROSS_PX))[known]),
            Hazard.DIM: ("dim", (error > 2)[known]),
            Hazard.BLANK: ("blank", trusted.ravel()),
        }[hazard]
        if counted.size:
            hits.setdefault(name, []).append(counted)
    means = {name: float(np.mean([row[name] for row in errors])) for name in errors[0]}
    return means | {name: 100 * float(np.concatenate(hits[name]).mean()) for name in hits}


def risk(metrics: dict[str, float]) -> float:
    """Bad-2 in good and dim light, plus penalties for missed obstacles and for phantom ones.

    Blank views do not count, as a graph masks them whatever its network says.
    """
    missed = 100 - metrics.get("thin", 100)
    bad2 = (metrics["bad2"] + metrics.get("dim", metrics["bad2"])) / 2
    return bad2 + 0.15 * missed + 0.25 * metrics.get("clipped", 0)
