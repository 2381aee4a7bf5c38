"""Validation scans under their maps: right calls and mistakes."""

from __future__ import annotations

import math

import cv2
import numpy as np

from nas3d.amounts import spread
from nas3d.ct.cam.maps import strength
from nas3d.ct.cam.occlusion import Probe
from nas3d.ct.cam.pictures import colours
from nas3d.ct.heads import Head
from nas3d.ct.model import CtModel
from nas3d.ct.task import CtTask
from nas3d.reports.section import Section, Viewer, picture_address

_VIEWED_PX = 256
_VIEWED_SLICES = 32
_VIEWED_CASES = 4


def check_sentence(head: Head) -> str:
    if (check := head.map_check) is None:
        return (
            "No validation scan had evidence to check its maps on, so each is checked on its scan."
        )
    outcome = "pass" if check["passed"] else "fail, so occlusion maps replace them"
    return (
        f"On validation scans (n = {check['scans']}), hiding the peak of the network's own map "
        f"lowered the evidence by {check['at_peak']:.2f} logits, and hiding another place by "
        f"{check['elsewhere']:.2f}. Its maps {outcome}."
    )


def maps_section(title: str, model: CtModel, task: CtTask) -> Section:
    head, data = model.heads[task.finding], task.scans
    scans, logits = task.held_out_logits(model)
    probabilities = head.calibration.probabilities(logits)
    truths, calls = data.labels[scans], head.margins(probabilities).argmax(1)
    kinds: dict[tuple[int, int], list[int]] = {}
    for index in np.argsort(-truths, kind="stable"):
        kinds.setdefault((truths[index], calls[index]), []).append(index)
    right = [own for (truth, call), own in kinds.items() if truth == call]
    wrong = [own for (truth, call), own in kinds.items() if truth != call]
    groups = [*right[:1], *wrong[:2], *right[1:]]
    picked = [own[n] for n in range(_VIEWED_CASES) for own in groups if n < len(own)]
    section = Section(title, check_sentence(head))
    for index in picked[: max(1, _VIEWED_CASES // math.ceil(len(model.heads) / 2))]:
        shown = head.classes.index(head.positive) if head.positive else int(calls[index])
        probe = Probe(model.runner, head, data.volume(scans[index]), shown)
        coarse = probe.faithful_map(model.manifest["macs"])
        heat = coarse.geometry.spread(coarse.cells, list(map(np.arange, probe.volume.shape)))
        verdict = "right" if truths[index] == calls[index] else "a mistake"
        caption = (
            f"A validation scan that is truly {head.classes[truths[index]]}, called "
            f"{head.classes[calls[index]]}: {verdict}. Evidence for {head.classes[shown]} "
            f"(probability {probabilities[index, shown]:.2f}) by {coarse.method}; "
            "red is strong."
        )
        window = np.interp(head.window, model.preprocessing.window, (0, 1))
        grey = np.interp(probe.volume, window, (0, 255)).astype(np.uint8)
        section.viewers.append(_viewer(caption, grey, strength(head, heat), model))
    return section


def _viewer(caption: str, grey: np.ndarray, heat: np.ndarray, model: CtModel) -> Viewer:
    peak = int(heat.max((1, 2)).argmax())
    shown = sorted({peak, *spread(range(len(grey)), _VIEWED_SLICES)})
    sides = np.array(model.preprocessing.field[:0:-1])
    size = np.ceil(sides * _VIEWED_PX / sides.max()).astype(int).tolist()
    slices = []
    for index in shown:
        plain, warmth = (cv2.resize(plane[index], size) for plane in (grey, heat))
        cover = warmth[..., None]
        mapped = plain[..., None] * (1 - cover) + colours(warmth) * cover
        slices.append((picture_address(plain), picture_address(mapped.astype(np.uint8))))
    return Viewer(caption, slices, shown.index(peak))
