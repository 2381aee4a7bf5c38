"""A stereo bundle's errors on real pairs. Imports no torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nas3d.artifacts.files import checksum, seen_test
from nas3d.datasets.stereo_layouts import find_pairs
from nas3d.datasets.stereo_pairs import PairFiles
from nas3d.errors import Nas3dError
from nas3d.runtime.stereo import StereoModel
from nas3d.runtime.stereo_metrics import disparity_errors

_RESAMPLES = 2000


def evaluate_stereo(model: StereoModel, data: Path) -> dict[str, Any]:
    """Pairs that the model was trained or chosen on are left out and counted."""
    pairs = find_pairs(data)
    pairs = [pair for pair in pairs if pair.for_testing] or pairs
    was_seen = seen_test(model.manifest["seen"])
    fresh = [pair for pair in pairs if not was_seen(checksum(pair.left))]
    if not fresh:
        raise Nas3dError(
            f"the model was trained or chosen on all {len(pairs)} pairs in {data}, "
            "so they cannot test it"
        )
    figures = score_pairs(lambda left, right: model(left, right).disparity, fresh)
    return figures | {"left_out_as_seen": len(pairs) - len(fresh)}


def score_pairs(
    match: Callable[[np.ndarray, np.ndarray], np.ndarray], pairs: Sequence[PairFiles]
) -> dict[str, Any]:
    """Means over pairs, with 95% intervals from resampling whole scenes."""
    rows, scenes, masked = [], [], 0
    for files in pairs:
        pair = files.read()
        if np.isfinite(pair.scored).any():
            rows.append(disparity_errors(match(pair.left, pair.right), pair.scored))
            scenes.append(files.scene)
            masked += pair.visible is not None
    if not rows:
        raise Nas3dError(f"{pairs[0].truth} and the other true maps hold no valid disparity")

    groups = np.unique(scenes, return_inverse=True)[1]
    counts = np.bincount(groups)
    figures: dict[str, Any] = {}
    for name in rows[0]:
        sums = np.bincount(groups, [row[name] for row in rows])
        figures[name] = round(float(sums.sum() / len(rows)), 3)
        rng = np.random.default_rng(0)
        draws = (rng.integers(len(sums), size=len(sums)) for _ in range(_RESAMPLES))
        means = [sums[drawn].sum() / counts[drawn].sum() for drawn in draws]
        interval = np.percentile(means, (2.5, 97.5)).round(3).tolist()
        figures[f"{name}_ci"] = interval if len(sums) > 1 else None
    return figures | {
        "pairs": len(rows),
        "pairs_without_occluded_pixels": masked,
        "left_out_without_truth": len(pairs) - len(rows),
    }
