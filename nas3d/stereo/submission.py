"""Disparity files as KITTI's, Middlebury's and ETH3D's servers take them. Imports no torch."""

from __future__ import annotations

import time
from pathlib import Path

from nas3d.artifacts.files import new_results, write_atomically
from nas3d.artifacts.progress import progress
from nas3d.errors import Nas3dError
from nas3d.stereo.datasets.layouts import find_pairs
from nas3d.stereo.evaluation import Matcher
from nas3d.stereo.images import write_disparity

_LARGEST_PNG_PX = 255.99


def write_submission(model: Matcher, data: Path, out: Path) -> int:
    """Returns the number of maps. Of KITTI, only frame 10 counts, and `testing` if it is there."""
    pairs = find_pairs(data, truth=False)
    if testing := [pair for pair in pairs if pair.left.parent.parent.name.lower() == "testing"]:
        pairs = testing
    places = {pair: _place(pair.left) for pair in pairs if not pair.left.stem.endswith("_11")}
    names = sorted({place.parts[0] for place, _ in places.values()})
    if len(set(places.values())) < len(places):
        raise Nas3dError(f"{out} can hold one benchmark's maps only: give --data one set")
    with new_results(out, names, overwrite=None) as draft:
        for pair, (place, note) in progress("maps", len(places), items=places.items()):
            views, start = pair.views(), time.perf_counter()
            disparity, seconds = model(*views).disparity, time.perf_counter() - start
            write_disparity(
                draft / place, disparity if note else disparity.clip(0, _LARGEST_PNG_PX)
            )
            if note:
                text = f"{'' if note.startswith('time') else 'runtime '}{seconds:.4f}\n"
                write_atomically((draft / place).with_name(note), text.encode())
    return len(places)


def _place(left: Path) -> tuple[Path, str]:
    """The map's path, and the name of the file for its time."""
    folder, group = left.resolve().parent.name, left.resolve().parent.parent.name
    if folder.lower() in ("image_2", "colored_0", "image_0"):
        return Path("disp_0" if folder.lower() == "image_2" else "", f"{left.stem}.png"), ""
    if left.stem != "im0":
        raise Nas3dError(
            f"{left} is not laid out as KITTI, MiddEval3 or ETH3D, which take submissions"
        )
    if group.startswith("two_view"):
        return Path("low_res_two_view", f"{folder}.pfm"), f"{folder}.txt"
    return Path(group, folder, "disp0nas3d.pfm"), "timenas3d.txt"
