"""Stereo pairs, in memory and as files."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nas3d.artifacts.images import decode
from nas3d.errors import Nas3dError
from nas3d.stereo.images import read_disparity, read_views
from nas3d.stereo.metrics import seen_from_both


class Pair(NamedTuple):
    """Views (H, W, 3) from 0 to 255, and the left one's true disparity, NaN where unknown."""

    left: np.ndarray
    right: np.ndarray
    disparity: np.ndarray
    visible: np.ndarray | None = None
    """Which pixels both cameras see, if the source says."""

    @property
    def scored(self) -> np.ndarray:
        """The truth that metrics count: without occluded pixels, where those are known."""
        if self.visible is None:
            return self.disparity
        return np.where(self.visible, self.disparity, np.float32("nan"))


@dataclass(frozen=True)
class PairFiles:
    scene: str
    """Pairs that show the same things share it."""
    left: Path
    right: Path
    truth: Path | None
    scale: float | None = None
    """Stored values per pixel of disparity; 0 for Middlebury's sizes, which each have their own."""
    right_truth: Path | None = None
    mask: Path | None = None
    """Marks what both cameras see: 255 in 8 bits, or not 0 in 16."""
    hidden: tuple[Path, ...] = ()
    """Each marks, by not 0, what only the left camera sees."""
    for_testing: bool = False
    """Its data set says so."""

    @property
    def files(self) -> list[Path]:
        parts = (self.left, self.right, self.truth, self.right_truth, self.mask, *self.hidden)
        return [file for file in parts if file]

    def views(self) -> tuple[np.ndarray, np.ndarray]:
        return read_views(self.left, self.right)

    def read(self, masked: bool = True) -> Pair:
        assert self.truth
        left, right = self.views()
        scale = self.scale if self.scale != 0 else _middlebury_scale(self.left, left.shape[1])

        def sized(file: Path, values: np.ndarray) -> np.ndarray:
            if values.shape != left.shape[:2]:
                found, expected = ("x".join(map(str, s)) for s in (values.shape, left.shape[:2]))
                raise Nas3dError(f"{file} is {found}, but {self.left} is {expected}")
            return values

        disparity, visible = sized(self.truth, read_disparity(self.truth, scale)), None
        if not masked:
            return Pair(left, right, disparity)
        if self.mask:
            marks = sized(self.mask, decode(self.mask))
            visible = marks == 255 if marks.dtype == np.uint8 else marks > 0
        elif self.right_truth:
            other = sized(self.right_truth, read_disparity(self.right_truth, scale))
            visible = seen_from_both(disparity, other)
        if self.hidden:
            marks = np.dstack([decode(file) for file in self.hidden])
            visible = sized(self.hidden[0], marks.max(2) == 0)
        return Pair(left, right, disparity, visible)


def _middlebury_scale(left: Path, width: int) -> float:
    """8-bit truth holds full-size disparities, except in 2001, which has eighths of a pixel."""
    if left.stem.lower() == "view1":  # 2005 and 2006, about 1300 px wide at full size
        return max(1, round(1320 / width))
    return 8 if width < 445 else max(1, round(1800 / width))  # 2001; 2003


def split_by_scene(
    pairs: list[PairFiles], validation_share: float
) -> tuple[list[PairFiles], list[PairFiles]]:
    """Training and validation pairs. The last scenes validate, so frames of a video stay apart."""
    scenes = list(dict.fromkeys(pair.scene for pair in pairs))
    count = min(math.ceil(len(scenes) * validation_share), len(scenes) - 1)
    held = set(scenes[len(scenes) - count :])
    return [p for p in pairs if p.scene not in held], [p for p in pairs if p.scene in held]
