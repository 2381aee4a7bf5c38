"""Finds stereo pairs in the folders of public sets, as downloaded, and in plain ones."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from nas3d.artifacts.files import naturally, walk
from nas3d.artifacts.images import IMAGE_SUFFIXES
from nas3d.errors import Nas3dError
from nas3d.stereo.datasets.pairs import PairFiles
from nas3d.stereo.images import SINTEL

_LAYOUTS = (
    "left/, right/ and disparity/ folders; KITTI's image_2, image_3 and disp_occ_0 or disp_noc_0 "
    "(2012: colored_0, colored_1, disp_occ); Middlebury or ETH3D scenes (im0, im1, disp0; "
    "view1, view5, disp1; im2, im6, disp2); Scene Flow; or Sintel"
)
_PASS = re.compile(r"frames_(clean|final)pass(_webp)?")
# Scene Flow keeps these in folders named left and right too.
_NOT_VIEWS = re.compile(
    r"disparit|occlusion|optical_flow|(object|material)_index|_boundaries|depth"
)
# Cloth1 and Cloth2 are one scene, as are Motorcycle and MotorcycleE. scene1 and scene2 are not.
_MIDDLEBURY_VARIANTS = re.compile(
    r"(art|artroom|baby|bandsaw|barn|bicycle|bowling|chess|classroom|cloth|crusade|curule|djembe"
    r"|ladder|lampshade|midd|motorcycle|octogons|pendulum|piano|playtable|podium|rocks|skates"
    r"|skiboots|sword|traproom|wood)\d?[elp]?|(.+)_\d[ls]"
)
_READABLE = IMAGE_SUFFIXES | {".pfm", ".npy"}


def find_pairs(root: Path, truth: bool = True) -> list[PairFiles]:
    """The pairs in or below `root`, in the order of their paths. `truth` keeps those with it."""
    if not root.is_dir():
        raise Nas3dError(f"{root} is not a folder")
    pairs: list[PairFiles] = []
    for folder, folders, _ in walk(root):
        entries = _by_stem(folder)
        if any(_PASS.fullmatch(name) or name.startswith("image_clean") for name in folders):
            folders[:] = [name for name in folders if not _NOT_VIEWS.search(name.lower())]
        found = [*_folder_pairs(folder, entries), *_middlebury_pairs(folder, entries)]
        found += _sintel_pairs(entries)
        pairs += [pair for pair in found if pair.truth or not truth]
        folders[:] = [] if found else folders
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
    scene, for_testing = None, False
    frames = next((p for p in folder.resolve().parents if _PASS.fullmatch(p.name)), None)
    if frames:  # Scene Flow, whose truth has a tree of its own
        inside = folder.resolve().relative_to(frames)
        truth = next(frames.parent.glob(f"disparity/{inside.as_posix()}/left"), None)
        scene, for_testing = (
            re.sub(r"_(augmented|difftex).*|_x2$", "", str(inside)),
            "TEST" in inside.parts,
        )
    kitti = left.name.lower() != "left"
    lefts, rights, truths = (_by_stem(part) if part else {} for part in (left, right, truth))
    if lefts and not any(file.suffix.lower() in IMAGE_SUFFIXES for file in lefts.values()):
        return  # maps of each view, not the views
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
            scene or str(folder / name),
            lefts[name],
            rights[name],
            truths.get(name),
            mask=masks.get(name),
            for_testing=for_testing,
        )


def _sintel_pairs(entries: dict[str, Path]) -> Iterator[PairFiles]:
    for look in ("clean", "final"):
        if not {f"{look}_left", f"{look}_right"} <= set(entries):
            continue
        for left in sorted(entries[f"{look}_left"].glob("*/frame_*.png")):
            frame = left.relative_to(entries[f"{look}_left"])
            right, truth, *hidden = (
                entries[name] / frame if name in entries else None
                for name in (f"{look}_right", "disparities", "occlusions", "outofframe")
            )
            assert right
            pair = PairFiles(re.sub(r"_\d+$", "", left.parent.name), left, right, truth, SINTEL)
            yield replace(pair, hidden=tuple(filter(None, hidden)))


def _middlebury_pairs(folder: Path, entries: dict[str, Path]) -> Iterator[PairFiles]:
    name = re.sub(r"-(im)?perfect$", "", folder.resolve().name.lower())
    variant = _MIDDLEBURY_VARIANTS.fullmatch(name)
    scene = (variant[1] or variant[2]) if variant else name
    if "im0" in entries and "im1" in entries and "im6" not in entries:
        place = folder.resolve()
        beside = (
            place.parent.with_name(f"{place.parent.name}_gt") / place.name
            if place.parent.name
            else place
        )
        entries = (_by_stem(beside) if beside.is_dir() else {}) | entries  # ETH3D's truth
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
