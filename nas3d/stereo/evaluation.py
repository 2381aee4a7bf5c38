"""A stereo bundle's errors on real pairs, beside SGBM's. Imports no torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict, cast

import numpy as np

from nas3d.artifacts.bundle import Manifest
from nas3d.artifacts.files import checksum
from nas3d.artifacts.progress import progress
from nas3d.artifacts.seen import lineage, seen_test
from nas3d.errors import Nas3dError
from nas3d.stereo.camera.calibration import Rig
from nas3d.stereo.camera.formats import read_calibration
from nas3d.stereo.datasets.layouts import find_pairs
from nas3d.stereo.datasets.pairs import Pair, PairFiles
from nas3d.stereo.datasets.sketches import likeness_test
from nas3d.stereo.metrics import disparity_errors, thin_structures
from nas3d.stereo.prediction import Prediction
from nas3d.stereo.sgbm import Sgbm

Matcher = Callable[[np.ndarray, np.ndarray], Prediction]
_RESAMPLES = 2000
_DENSE_SHARE = 0.5  # sparser truth does not show what is thin


class Errors(TypedDict):
    """Each also has its interval, as `epe_ci`. docs/stereo.md defines them."""

    epe: float
    bad1: float
    bad2: float
    d1: float
    trusted: float
    bad2_trusted: float | None
    thin: float | None
    depth_error_m: float | None


class PairsResult(Errors):
    kind: Literal["pairs"]
    sgbm: Errors
    pairs: int
    pairs_without_occluded_pixels: int
    left_out_without_truth: int
    left_out_as_seen: int


def evaluate_pairs(model: Matcher, manifest: Manifest, data: Path) -> PairsResult:
    """Pairs that the model was trained or chosen on are left out and counted."""
    pairs = find_pairs(data)
    pairs = [pair for pair in pairs if pair.for_testing] or pairs
    was_seen, parts = seen_test(manifest["seen"]), lineage(manifest["seen"])
    looks_seen = likeness_test(sketch for part in parts for sketch in part.get("sketches", ()))
    fresh = [p for p in pairs if not (was_seen(checksum(p.left)) or looks_seen(p.left))]
    if not fresh:
        raise Nas3dError(
            f"the model was trained or chosen on all {len(pairs)} pairs in {data}, "
            "so they cannot test it"
        )
    sgbm = Sgbm(manifest["preprocessing"]["max_disparity"], manifest["preprocessing"]["size"])
    ours, theirs = score_pairs([model, sgbm], progress("pairs", len(fresh), items=fresh))
    more = {"kind": "pairs", "sgbm": theirs, "left_out_as_seen": len(pairs) - len(fresh)}
    return cast(PairsResult, ours | more)


def score_pairs(matchers: Sequence[Matcher], pairs: Iterable[PairFiles]) -> list[dict[str, Any]]:
    """Each matcher's means over pairs, with 95% intervals from resampling whole scenes."""
    rows, scenes, masked, empty = [], [], 0, []
    for files in pairs:
        pair = files.read()
        if not np.isfinite(pair.scored).any():
            empty.append(files.truth)
            continue
        rig = _rig(files, pair)
        rows.append([_errors(match(pair.left, pair.right), pair, rig) for match in matchers])
        scenes.append(files.scene)
        masked += pair.visible is not None
    if not rows:
        raise Nas3dError(f"{empty[0]} and the other true maps hold no valid disparity")
    counts = {
        "pairs": len(rows),
        "pairs_without_occluded_pixels": masked,
        "left_out_without_truth": len(empty),
    }
    return [_means(own, scenes) | counts for own in zip(*rows, strict=True)]


def _rig(files: PairFiles, pair: Pair) -> Rig | None:
    """From the calibration that Middlebury, ETH3D or KITTI keeps for the pair, if it suits it."""
    scene, kitti = files.left.parent, f"{files.left.stem.partition('_')[0]}.txt"
    places = [
        scene / "calib.txt",
        *(scene.parent / n / kitti for n in ("calib_cam_to_cam", "calib")),
    ]
    try:
        calibration = read_calibration(next(filter(Path.is_file, places), None))
        return calibration.rig(pair.disparity.shape, rectified=True) if calibration else None
    except Nas3dError:
        return None


def _errors(found: Prediction, pair: Pair, rig: Rig | None) -> dict[str, float]:
    """NaN for what this pair cannot measure."""

    def percent(hits: np.ndarray) -> float:
        return 100 * float(hits.mean()) if hits.size else np.nan

    truth = pair.scored
    known, right = np.isfinite(truth), abs(found.disparity - truth) <= 2
    trusted, dense = found.trusted & known, np.isfinite(pair.disparity).mean() > _DENSE_SHARE
    metres = abs(rig.depth(found.disparity) - rig.depth(truth))[trusted] if rig else np.empty(0)
    metres = metres[np.isfinite(metres)]
    return disparity_errors(found.disparity, truth) | {
        "trusted": percent(trusted[known]),
        "bad2_trusted": percent(~right[trusted]),
        "thin": percent((trusted & right)[thin_structures(truth) & dense]),
        "depth_error_m": float(np.median(metres)) if metres.size else np.nan,
    }


def _means(rows: Sequence[Mapping[str, float]], scenes: Sequence[str]) -> dict[str, object]:
    means: dict[str, object] = {}
    for name in rows[0]:
        values = np.array([row[name] for row in rows])
        known = np.isfinite(values)
        means[name] = means[f"{name}_ci"] = None
        if not known.any():
            continue
        groups = np.unique(np.array(scenes)[known], return_inverse=True)[1]
        counts, sums = np.bincount(groups), np.bincount(groups, values[known])
        rng = np.random.default_rng(0)
        draws = (rng.integers(len(sums), size=len(sums)) for _ in range(_RESAMPLES))
        resampled = [sums[drawn].sum() / counts[drawn].sum() for drawn in draws]
        low, high = np.percentile(resampled, (2.5, 97.5)).round(3).tolist()
        means[name] = round(float(values[known].mean()), 3)
        means[f"{name}_ci"] = [low, high] if low < high else None
    return means
