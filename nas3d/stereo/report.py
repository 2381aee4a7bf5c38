"""Disparity, error and confidence on samples."""

from __future__ import annotations

import math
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
_HAZARDS = {
    "thin": "It finds and trusts {:.0f}% of the pixels of synthetic poles, wires and railings.",
    "clipped": "At most {:.1f}% of overexposed pixels are trusted and wrong, and no blank one.",
}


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
    shown = [_answer(model), _frontier(model, task)]
    for title, pair in pairs.items():
        if pair.left.shape[1] <= model.size[1]:  # better cut than scaled down
            top = max(0, len(pair.left) - model.size[0]) // 2
            pair = Pair(*(image[top : top + model.size[0]] for image in pair[:3]))
        found = model(pair.left, pair.right)
        metrics = disparity_errors(found.disparity, pair.disparity)
        section = Section(
            title, "EPE {epe:.2f} px and bad-2 {bad2:.1f}%, on pixels with truth.".format(**metrics)
        )
        error = np.nan_to_num(np.abs(found.disparity - pair.disparity)) * (255 / _WORST_PX)
        heat = cv2.applyColorMap(cv2.convertScaleAbs(error), cv2.COLORMAP_INFERNO)[..., ::-1]
        section.picture("The left view", pair.left)
        section.picture(
            "Disparity, from far (blue) to near (red)", disparity_picture(found.disparity)
        )
        section.picture(f"Error, from 0 (black, also where unknown) to {_WORST_PX} px", heat)
        section.picture(
            "Confidence, from 0 (black) to 1", cv2.convertScaleAbs(found.confidence, alpha=255)
        )
        shown.append(section)
    return shown


def _answer(model: StereoModel) -> Section:
    manifest = model.manifest
    latency, metrics = manifest["latency"], manifest["validation"]
    budget = f", within its budget of {latency['budget_ms']:g} ms" if latency["budget_ms"] else ""
    if latency.get("over_budget"):
        budget = f", over its budget of {latency['budget_ms']:g} ms"
    points = [
        "At {}x{} pixels, ".format(*model.size)
        + f"the network {'takes' if latency['measured'] else 'is predicted to take'} "
        f"{latency['median_ms']:.1f} ms, and {latency['p95_ms']:.1f} ms at the 95th percentile"
        + budget
        + " ({device}, {backend}, {precision}, threads: {threads}).".format(**latency),
        f"On {manifest.get('validated_on', 'its validation pairs')}, {metrics['bad2']:.1f}% of "
        f"its pixels are over 2 px wrong, and the mean error is {metrics['epe']:.2f} px. Those "
        "pairs chose it: `nas3d evaluate` tests it on yours, beside SGBM.",
        *(text.format(metrics[name]) for name, text in _HAZARDS.items() if name in metrics),
    ]
    return Section("The result", points=points, leads=True)


def _frontier(model: StereoModel, task: Task | None) -> Section:
    latency = model.manifest["latency"]
    section = Section("Faster or slower")
    shipped = task is None and "procedural" in model.manifest.get("validated_on", "procedural")
    origin, reach = (
        "" if shipped else " --from RUN",
        model.manifest["preprocessing"]["max_disparity"],
    )
    shape = "--size {}x{} --max-disparity {}".format(*model.size, reach)
    section.text = "For a network that takes half or twice this time:"
    for name, factor in (("faster", 0.5), ("slower", 2)):
        milliseconds = math.ceil(factor * (latency["budget_ms"] or latency["p95_ms"]))
        section.commands.append(
            f"nas3d extract{origin} --latency {milliseconds}ms {shape} --out {name}"
        )
    if frontier := model.manifest.get("frontier"):
        caption = (
            "On the run's validation pairs. The other subnets' times on this device are predicted, "
            "and so is this network's error"
        )
        with section.chart(caption, "median time (ms)", "bad-2 (%)", "x") as axes:
            times, errors = zip(*frontier["subnets"], strict=True)
            axes.plot(times, errors, "o-", color="0.6", markersize=4, label="the best for its time")
            own = latency["median_ms"], frontier["predicted_error"]
            axes.plot(*own, "*", color="C3", markersize=13, label="this network")
            if latency["budget_ms"] and latency["budget_ms"] < 4 * max(times):
                axes.axvline(latency["budget_ms"], linestyle=":", color="C3", label="its budget")
    return section
