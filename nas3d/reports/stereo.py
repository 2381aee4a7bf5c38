"""Disparity, error and confidence on samples."""

from __future__ import annotations

import cv2
import numpy as np

from nas3d.datasets.bundled import motorcycle
from nas3d.datasets.stereo_pairs import Pair
from nas3d.reports.figures import Section
from nas3d.runtime.pictures import disparity_picture
from nas3d.runtime.stereo import StereoModel
from nas3d.runtime.stereo_metrics import disparity_errors
from nas3d.tasks.task import Task

_WORST_PX = 4


def samples(model: StereoModel, task: Task | None) -> list[Section]:
    """Middlebury's Motorcycle, and the first and last of a run's validation pairs."""
    pairs = {"Middlebury's Motorcycle": motorcycle()}
    batches = [b for b in task.validation_batches() if "hazard" not in b] if task else []
    for index in sorted({0, len(batches) - 1}) if batches else ():
        left, right, truth = (batches[index][key][0].numpy() for key in Pair._fields[:3])
        pairs[f"Validation pair {index + 1}"] = Pair(left, right, truth[0])
    sections = []
    for title, pair in pairs.items():
        if pair.left.shape[1] <= model.size[1]:  # better cut than scaled down
            top = max(0, len(pair.left) - model.size[0]) // 2
            pair = Pair(*(image[top : top + model.size[0]] for image in pair[:3]))
        found = model(pair.left, pair.right)
        figures = disparity_errors(found.disparity, pair.disparity)
        section = Section(title, "EPE {epe:.2f} px, bad-2 {bad2:.1f}%.".format(**figures))
        error = np.nan_to_num(np.abs(found.disparity - pair.disparity)) * (255 / _WORST_PX)
        heat = cv2.applyColorMap(cv2.convertScaleAbs(error), cv2.COLORMAP_INFERNO)[..., ::-1]
        section.picture("The left view", pair.left)
        section.picture("Disparity", disparity_picture(found.disparity))
        section.picture(f"Error, from 0 (black, also where unknown) to {_WORST_PX} px", heat)
        section.picture("Confidence", cv2.convertScaleAbs(found.confidence, alpha=255))
        sections.append(section)
    return sections
