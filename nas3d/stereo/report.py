"""Disparity, error and confidence on samples."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from nas3d.artifacts.bundle import Bundle
from nas3d.errors import Nas3dError
from nas3d.reports.section import Section
from nas3d.stereo.datasets.bundled import motorcycle
from nas3d.stereo.datasets.pairs import Pair
from nas3d.stereo.metrics import disparity_errors
from nas3d.stereo.model import StereoModel
from nas3d.stereo.pictures import disparity_picture
from nas3d.train.task import Task

_WORST_PX = 4


def sections(bundle: Path, task: Task | None, rivals: Sequence[Path]) -> list[Section]:
    """Middlebury's Motorcycle, and the first and last of a run's validation pairs."""
    if rivals:
        raise Nas3dError("--compare is for CT runs")
    model = StereoModel(Bundle.open(bundle), "cpu", None, check=False)
    pairs = {"Middlebury's Motorcycle": motorcycle()}
    batches = [b for b in task.validation_batches() if "hazard" not in b] if task else []
    for index in sorted({0, len(batches) - 1}) if batches else ():
        left, right, truth = (batches[index][key][0].numpy() for key in Pair._fields[:3])
        pairs[f"Validation pair {index + 1}"] = Pair(left, right, truth[0])
    shown = []
    for title, pair in pairs.items():
        if pair.left.shape[1] <= model.size[1]:  # better cut than scaled down
            top = max(0, len(pair.left) - model.size[0]) // 2
            pair = Pair(*(image[top : top + model.size[0]] for image in pair[:3]))
        found = model(pair.left, pair.right)
        metrics = disparity_errors(found.disparity, pair.disparity)
        section = Section(title, "EPE {epe:.2f} px, bad-2 {bad2:.1f}%.".format(**metrics))
        error = np.nan_to_num(np.abs(found.disparity - pair.disparity)) * (255 / _WORST_PX)
        heat = cv2.applyColorMap(cv2.convertScaleAbs(error), cv2.COLORMAP_INFERNO)[..., ::-1]
        section.picture("The left view", pair.left)
        section.picture("Disparity", disparity_picture(found.disparity))
        section.picture(f"Error, from 0 (black, also where unknown) to {_WORST_PX} px", heat)
        section.picture("Confidence", cv2.convertScaleAbs(found.confidence, alpha=255))
        shown.append(section)
    return shown
