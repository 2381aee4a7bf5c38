"""Batches for the stereo task: procedural scenes, mixed with the user's real pairs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from nas3d.amounts import spread
from nas3d.artifacts.config import at_least, between
from nas3d.errors import Nas3dError
from nas3d.stereo.datasets.layouts import find_pairs
from nas3d.stereo.datasets.pairs import Pair, PairFiles, split_by_scene
from nas3d.stereo.hazards import hazard_pairs
from nas3d.stereo.scenes.augment import (
    Geometry,
    blinded,
    photograph,
    random_crop,
    random_light,
    rescaled,
    side_by_side,
)
from nas3d.stereo.scenes.obstacles import with_obstacles
from nas3d.stereo.scenes.render import render_scene
from nas3d.stereo.scenes.textures import built_in_textures
from nas3d.train.task import Batch

_TRAINING, _VALIDATION, _CHECK, _HALVES = range(4)  # random streams, so no scene is in two
_HAZARDS = _HALVES + 2
_HAZARD_PAIRS = 6
_REAL_TEXTURES = 32
_HARSH_EVERY = 4
_OBSTACLE_SHARE, _BLINDED_SHARE = 0.5, 0.015
_KEPT_PIXELS = 1 << 24
_REAL_VALIDATION_PAIRS = 24
_REAL_VALIDATION_SIZE = (384, 768)
_REAL_VALIDATION_DISPARITY = 192


@dataclass(frozen=True, kw_only=True)
class StereoOptions:
    batch_size: int = at_least(1, default=4)
    crop: tuple[int, int] = at_least(72, default=(160, 320))
    strips: int = between(1, 4, default=1)
    max_disparity: int = at_least(16, default=96)
    loss: Literal["robust", "smooth_l1"] = "robust"
    photometric: float = at_least(0, default=0.0)
    geometry: Geometry = "varied"
    data_weights: tuple[float, ...] = at_least(1e-9, default=())
    real_share: float = between(0, 1, default=0.5)
    validation_share: float = between(0, 1, default=0.25)
    validation_scenes: int = at_least(0, default=12)
    validation_size: tuple[int, int] = at_least(32, default=(256, 512))
    calibration_batches: int = at_least(1, default=6)


class StereoData:
    def __init__(self, options: StereoOptions, seed: int, folders: Sequence[Path]) -> None:
        self.options, self.seed = options, seed
        self._kept: dict[PairFiles, Pair] = {}
        if options.data_weights and len(options.data_weights) != len(folders):
            raise Nas3dError(f"data_weights needs a number for each of {len(folders)} data paths")
        sets = [[pair for pair in find_pairs(folder) if not pair.for_testing] for folder in folders]
        splits = [split_by_scene(pairs, options.validation_share) for pairs in sets]
        self.held_out = [pair for _, held in splits for pair in held]
        scenes = {pair.scene for pair in self.held_out}
        sets = [[pair for pair in pairs if pair.scene not in scenes] for pairs, _ in splits]
        self.training = [pair for pairs in sets for pair in pairs]
        if folders and not self.training:
            raise Nas3dError(f"{folders[0]} holds only test pairs, which never train")
        weights = options.data_weights or list(map(len, sets))
        self._odds = {
            pair: weight / len(pairs)
            for pairs, weight in zip(sets, weights, strict=True)
            for pair in pairs
        }
        self._pools = {half: self._pool(half) for half in (None, 0, 1)}

    def _pool(self, half: int | None) -> tuple[list[PairFiles], np.ndarray]:
        """The pairs to draw from, and their cumulative odds."""
        pairs = self.training if half is None else split_by_scene(self.training, 0.5)[half]
        return pairs, np.cumsum([self._odds[pair] for pair in pairs])

    @cached_property
    def _textures(self) -> list[np.ndarray]:
        real = [files.views()[0] for files in spread(self.training, _REAL_TEXTURES)]
        return [*built_in_textures(), *(view[:768, :768].astype(np.uint8) for view in real)]

    def training_batch(self, step: int, half: int | None = None) -> Batch:
        rng = np.random.default_rng(
            [self.seed, _TRAINING if half is None else _HALVES + half, step]
        )
        pairs = [self._stacked_pair(rng, half) for _ in range(self.options.batch_size)]
        return as_batch(pairs, self.options.max_disparity)

    def _stacked_pair(self, rng: np.random.Generator, half: int | None) -> Pair:
        """Rectified rows are independent, so strips of several scenes make one pair."""
        (height, width), count = self.options.crop, self.options.strips
        heights = map(len, np.array_split(range(height), count))
        strips = [self._training_pair(rng, half, (rows, width))[:3] for rows in heights]
        return Pair(*map(np.vstack, zip(*strips, strict=True)))

    def _training_pair(
        self, rng: np.random.Generator, half: int | None, crop: tuple[int, int]
    ) -> Pair:
        options = self.options
        # Some pairs are enlarged, as a subnet with a high working resolution sees them.
        zoom = rng.uniform(1, 1.6) if options.geometry == "varied" and rng.random() < 0.3 else 1
        size = [round(side / zoom) for side in crop]
        reach = (options.max_disparity - 2) / zoom
        if self._pools[half][0] and rng.random() < options.real_share:
            pair = self._real_crop(rng, half, size, reach)
        else:
            pair = render_scene(rng, self._textures, size, reach)
        if options.geometry != "varied":
            return rescaled(photograph(rng, pair), *crop)
        if rng.random() < _OBSTACLE_SHARE:
            pair = with_obstacles(rng, pair, self._textures, reach)
        if rng.random() < _BLINDED_SHARE:
            pair = blinded(rng, pair)
        return rescaled(photograph(rng, pair, random_light(rng)), *crop)

    def _real_crop(
        self, rng: np.random.Generator, half: int | None, size: Sequence[int], reach: float
    ) -> Pair:
        (real, odds), geometry = self._pools[half], self.options.geometry
        pair = self._read(real[int(np.searchsorted(odds, rng.random() * odds[-1]))])
        height, width = size
        if geometry == "varied" and pair.disparity.shape[1] < width and rng.random() < 0.6:
            # Enlarged to fit, a small pair would never show a sharp edge.
            parts = (width // 2, width - width // 2)
            crops = (self._real_crop(rng, half, (height, part), reach / 2) for part in parts)
            return side_by_side(*crops)
        return random_crop(rng, pair, size, reach, geometry)

    def _read(self, files: PairFiles) -> Pair:
        """A small set is kept in memory, as decoding takes longer than all the rest."""
        pair = self._kept.get(files) or files.read(masked=False)
        if len(self.training) * pair.disparity.size <= _KEPT_PIXELS:
            self._kept[files] = pair
        return pair

    def validation_batches(self, stride: int = 1) -> list[Batch]:
        """One pair each, with truth on the pixels that metrics count. The hazards come last."""
        options, scenes, real = self.options, [], []
        for index in range(0, options.validation_scenes or 4 * (not self.held_out), stride):
            rng = np.random.default_rng([self.seed, _VALIDATION, index])
            pair = render_scene(
                rng, built_in_textures(), options.validation_size, options.max_disparity
            )
            # Training's camera is worse than most. Seen through it alone, subnets of high
            # resolution would rank far lower than they do on real pairs.
            harsh = index % _HARSH_EVERY == _HARSH_EVERY - 1
            scenes.append(photograph(rng, pair) if harsh else pair)
        for files in spread(self.held_out, _REAL_VALIDATION_PAIRS)[::stride]:
            pair = files.read()
            if not np.isfinite(pair.scored).any():
                raise Nas3dError(f"{files.truth} has no valid disparity, so it cannot validate")
            real.append(_validation_window(pair))
        batches = [_scored(pair, options.max_disparity) for pair in scenes]
        batches += [_scored(pair, _REAL_VALIDATION_DISPARITY) for pair in real]
        rng, reach = np.random.default_rng([self.seed, _HAZARDS]), options.max_disparity + 32
        backgrounds = spread(real, _HAZARD_PAIRS) or scenes[:_HAZARD_PAIRS]
        for hazard, pair in hazard_pairs(rng, backgrounds, built_in_textures(), reach - 2):
            batches.append(_scored(pair, reach) | {"hazard": torch.tensor(hazard)})
        return batches


def _scored(pair: Pair, max_disparity: int) -> Batch:
    return as_batch([pair._replace(disparity=pair.scored)], max_disparity)


def check_batch(size: Sequence[int], max_disparity: int) -> Batch:
    """A synthetic pair on which to compare and time a graph."""
    pair = _check_scene(min(max_disparity * 512 / size[1], 96))
    return as_batch([rescaled(pair, *size)], max_disparity)


@lru_cache(maxsize=4)
def _check_scene(reach: float) -> Pair:
    rng = np.random.default_rng([0, _CHECK])
    return photograph(rng, render_scene(rng, built_in_textures(), (256, 512), reach))


def _validation_window(pair: Pair) -> Pair:
    """A bounded part of `pair` around its truth, shrunk if its disparities need that."""
    pair = pair._replace(disparity=pair.scored)
    shrink = _REAL_VALIDATION_DISPARITY / np.nanpercentile(pair.disparity, 99)
    if shrink < 1:
        pair = rescaled(pair, *(max(1, round(side * shrink)) for side in pair.disparity.shape))
    known = np.argwhere(np.isfinite(pair.disparity))
    centre = known[np.abs(known - known.mean(0)).sum(1).argmin()]
    window = []
    for middle, side, most in zip(centre, pair.disparity.shape, _REAL_VALIDATION_SIZE, strict=True):
        start = max(0, min(middle - most // 2, side - most))
        window.append(slice(start, start + most))
    rows, columns = window
    return Pair(pair.left[rows, columns], pair.right[rows, columns], pair.disparity[rows, columns])


def as_batch(pairs: Sequence[Pair], max_disparity: int) -> Batch:
    """`left` and `right` (B, H, W, 3) uint8, and `disparity` (B, 1, H, W)."""
    lefts, rights, truths, _ = zip(*pairs, strict=True)
    return {
        "left": torch.from_numpy(np.stack(lefts).astype(np.uint8)),
        "right": torch.from_numpy(np.stack(rights).astype(np.uint8)),
        "disparity": torch.from_numpy(np.stack(truths)[:, None].astype(np.float32)),
        "max_disparity": torch.tensor(max_disparity),
    }
