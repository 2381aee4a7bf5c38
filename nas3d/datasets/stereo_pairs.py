"""Real stereo pairs: Middlebury (2001 to 2021, MiddEval3), KITTI and plain folders."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nas3d.artifacts.files import naturally
from nas3d.errors import Nas3dError
from nas3d.runtime.images import IMAGE_SUFFIXES, decode, read_disparity, read_views
from nas3d.runtime.stereo_metrics import seen_from_both

_LAYOUTS = (
    "left/, right/ and disparity/ folders; KITTI's image_2, image_3 and disp_occ_0 or disp_noc_0 "
    "(2012: colored_0, colored_1, disp_occ); or Middlebury scenes (im0, im1, disp0; "
    "view1, view5, disp1; im2, im6, disp2)"
)
_READABLE = IMAGE_SUFFIXES | {".pfm", ".npy"}


class Pair(NamedTuple):
    """Views (H, W, 3) from 0 to 255, and the left one's true disparity, NaN where unknown."""

    left: np.ndarray
    right: np.ndarray
    disparity: np.ndarray
    visible: np.ndarray | None = None
    """Which pixels both cameras see, if the source says."""

    @property
    def scored(self) -> np.ndarray:
        """The truth that figures count: without occluded pixels, where those are known."""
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

    def views(self) -> tuple[np.ndarray, np.ndarray]:
        return read_views(self.left, self.right)

    def read(self) -> Pair:
        assert self.truth
        left, right = self.views()
        scale = self.scale if self.scale != 0 else _middlebury_scale(self.left, left.shape[1])

        def sized(file: Path, values: np.ndarray) -> np.ndarray:
            if values.shape != left.shape[:2]:
                found, expected = ("x".join(map(str, s)) for s in (values.shape, left.shape[:2]))
                raise Nas3dError(f"{file} is {found}, but {self.left} is {expected}")
            return values

        disparity, visible = sized(self.truth, read_disparity(self.truth, scale)), None
        if self.mask:
            marks = sized(self.mask, decode(self.mask))
            visible = marks == 255 if marks.dtype == np.uint8 else marks > 0
        elif self.right_truth:
            other = sized(self.right_truth, read_disparity(self.right_truth, scale))
            visible = seen_from_both(disparity, other)
        return Pair(left, right, disparity, visible)


def _middlebury_scale(left: Path, width: int) -> float:
    """8-bit truth holds full-size disparities, except in 2001, which has eighths of a pixel."""
    if left.stem.lower() == "view1":  # 2005 and 2006, about 1300 px wide at full size
        return max(1, round(1320 / width))
    return 8 if width < 445 else max(1, round(1800 / width))  # 2001; 2003


def find_pairs(root: Path, truth: bool = True) -> list[PairFiles]:
    """The pairs in or below `root`, in the order of their paths. `truth` keeps those with it."""
    if not root.is_dir():
        raise Nas3dError(f"{root} is not a folder")
    pairs: list[PairFiles] = []
    for here, folders, _ in os.walk(root, followlinks=True):
        folder = Path(here)
        entries = _by_stem(folder)
        found = [*_folder_pairs(folder, entries), *_middlebury_pairs(folder, entries)]
        pairs += [pair for pair in found if pair.truth or not truth]
        folders[:] = [] if found else sorted(name for name in folders if name[0] != ".")
    if not pairs:
        raise Nas3dError(
            f"{root} holds no stereo pairs{' with truth' * truth}. Expected {_LAYOUTS}"
        )
    return pairs


def _by_stem(folder: Path) -> dict[str, Path]:
    """Subfolders and readable files, by lower-case name. Of two formats, PFM or NPY wins."""
    paths = sorted(folder.iterdir(), key=lambda p: (p.suffix.lower() in (".pfm", ".npy"), p.name))
    return {
        path.stem.lower(): path
        for path in paths
        if path.name[0] != "." and (path.suffix.lower() in _READABLE or path.is_dir())
    }


def _first(entries: dict[str, Path], *stems: str) -> Path | None:
    return next((entries[stem] for stem in stems if stem in entries), None)


def _folder_pairs(folder: Path, entries: dict[str, Path]) -> Iterator[PairFiles]:
    """KITTI and plain folders: one folder for each view, and one for the truth."""
    entries = {name: path for name, path in entries.items() if path.is_dir()}
    left = _first(entries, "left", "image_2", "colored_0", "image_0")
    right = _first(entries, "right", "image_3", "colored_1", "image_1")
    truth = _first(entries, "disparity", "disp", "disp_occ_0", "disp_occ", "disp_noc_0", "disp_noc")
    if not (left and right):
        return
    kitti = left.name.lower() != "left"
    lefts, rights, truths = (_by_stem(part) if part else {} for part in (left, right, truth))
    visible = _first(entries, "disp_noc_0", "disp_noc")
    masks = _by_stem(visible) if visible and visible != truth else {}
    # KITTI also has each next frame, without truth.
    names = sorted(truths if kitti and truth else {*lefts, *rights, *truths}, key=naturally)
    for source, files in ((left, lefts), (right, rights), (truth, truths)):
        if source and (missing := [name for name in names if name not in files]):
            raise Nas3dError(
                f"{source} has no file for {len(missing)} of {len(names)} pairs "
                f"({', '.join(missing[:5])}): a pair's files must share their name"
            )
    for name in names:
        yield PairFiles(
            str(folder / name), lefts[name], rights[name], truths.get(name), mask=masks.get(name)
        )


def _middlebury_pairs(folder: Path, entries: dict[str, Path]) -> Iterator[PairFiles]:
    # Cloth1 and Cloth2, or Motorcycle, MotorcycleE and Motorcycle-perfect, are one scene.
    name = re.sub(r"(-(im)?perfect|\d+|(?<=[a-z])[ELP])$", "", folder.resolve().name) or folder.name
    scene = name.lower()
    if "im0" in entries and "im1" in entries and "im6" not in entries:
        truth = _first(entries, "disp0gt", "disp0")
        right_truth, mask = _first(entries, "disp1gt", "disp1"), entries.get("mask0nocc")
        yield PairFiles(scene, entries["im0"], entries["im1"], truth, None, right_truth, mask)
    if {"scene1.row3.col3", "scene1.row3.col4", "truedisp.row3.col3"} <= set(entries):  # Tsukuba
        left, right = entries["scene1.row3.col3"], entries["scene1.row3.col4"]
        yield PairFiles(scene, left, right, entries["truedisp.row3.col3"], 16)
    for image, a, b in (("view", 1, 5), ("im", 2, 6)):
        views = entries
        if image == "view" and "view1" not in entries and "illum1" in entries:
            views = _by_stem(_by_stem(entries["illum1"]).get("exp1", folder))
        if {f"{image}{a}", f"{image}{b}"} <= set(views):
            left, right = views[f"{image}{a}"], views[f"{image}{b}"]
            yield PairFiles(scene, left, right, entries.get(f"disp{a}"), 0, entries.get(f"disp{b}"))


def split_by_scene(
    pairs: list[PairFiles], validation_share: float
) -> tuple[list[PairFiles], list[PairFiles]]:
    """Training and validation pairs. The last scenes validate, so frames of a video stay apart."""
    scenes = list(dict.fromkeys(pair.scene for pair in pairs))
    count = min(math.ceil(len(scenes) * validation_share), len(scenes) - 1)
    held = set(scenes[len(scenes) - count :])
    return [p for p in pairs if p.scene not in held], [p for p in pairs if p.scene in held]
