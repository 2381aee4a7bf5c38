"""Class activation maps, from a network's coarse grid back to the scan's own."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict, cast

import cv2
import numpy as np

from nas3d.artifacts.files import new_results, write_json
from nas3d.artifacts.images import write_image
from nas3d.ct.cam.occlusion import EvidenceMap
from nas3d.ct.model import CtModel, Diagnosis
from nas3d.ct.scans.nifti import write_nifti

PLANES = ("axial", "coronal", "sagittal")
FILES = (*(f"{plane}.png" for plane in PLANES), "cam.json", "cam.nii.gz")
_PICTURE_PX = 448


class CamSummary(TypedDict):
    """Also has the `class` that the map is for."""

    prediction: str
    probabilities: dict[str, float]
    positive_evidence: bool
    peak_voxel: list[int] | None
    method: str
    map_cells: list[int]
    cell_size: list[float]
    cell_unit: str
    synthetic: bool


def strength(model: CtModel, evidence: np.ndarray) -> np.ndarray:
    """From 0 to 1, the same on every scan. Of two classes, 0.8 is evidence for odds of 9 to 1."""
    return np.tanh(np.float32(model.calibration.scale) * evidence)


def on_scan(model: CtModel, found: Diagnosis, coarse: EvidenceMap) -> np.ndarray:
    """`coarse`'s positive part at the scan's upright voxels; 0 outside what the network saw."""
    places = []
    for corner, side, length, size in zip(
        *model.preprocessing.box(found.survey), found.survey.shape, model.size, strict=True
    ):
        share = (np.arange(length) + 0.5 - corner) / side
        places.append(np.where((share >= 0) & (share <= 1), share * size - 0.5, np.nan))
    return coarse.geometry.spread(coarse.cells, places)


def write_cam(
    model: CtModel,
    found: Diagnosis,
    name: str,
    coarse: EvidenceMap,
    out: Path,
    overwrite: bool,
) -> CamSummary:
    heat = on_scan(model, found, coarse)
    positive = bool(heat.max() > 0)
    peak = np.unravel_index(heat.argmax(), heat.shape) if positive else np.array(heat.shape) // 2
    peak_voxel = np.unravel_index(found.scan.as_stored(heat).argmax(), found.scan.voxels.shape)
    heat = strength(model, heat)
    stored = found.scan.as_stored(heat)
    unit = "voxels" if found.scan.axes_mm is None else "mm"
    voxel = model.preprocessing.box(found.survey)[1] / model.size * found.scan.spacing
    cell = (voxel * coarse.geometry.strides).round(1).tolist()
    summary = {
        "class": name,
        "prediction": found.prediction,
        "probabilities": found.probabilities,
        "positive_evidence": positive,
        "peak_voxel": [int(i) for i in peak_voxel[::-1]] if positive else None,
        "method": coarse.method,
        "map_cells": list(coarse.cells.shape),
        "cell_size": cell,
        "cell_unit": unit,
        "synthetic": model.synthetic,
    }
    caption = [
        f"{coarse.method} cells: {' x '.join(map(str, cell))} {unit}"
        if positive
        else "No positive evidence",
        *(["Model trained on synthetic phantoms"] if summary["synthetic"] else []),
    ]
    with new_results(out, FILES, overwrite) as draft:
        write_nifti(draft / "cam.nii.gz", stored, found.scan)
        for axis, plane in enumerate(PLANES):
            picture = _overlay(model, found, heat, axis, int(peak[axis]))
            write_image(draft / f"{plane}.png", _captioned(picture, caption))
        write_json(draft / "cam.json", summary)
    return cast(CamSummary, summary)


def colours(heat: np.ndarray) -> np.ndarray:
    """RGB, from blue at 0 to red at 1."""
    return cv2.applyColorMap(cv2.convertScaleAbs(heat, alpha=255), cv2.COLORMAP_JET)[..., ::-1]


def _overlay(
    model: CtModel, found: Diagnosis, heat: np.ndarray, axis: int, index: int
) -> np.ndarray:
    """One slice as radiologists view it: head up, the patient's left on the right."""
    low, high = model.preprocessing.window
    cut: tuple[Any, ...] = (*[slice(None)] * axis, index)
    grey, warmth = ((found.scan.upright()[cut] - low) / (high - low)).clip(0, 1), heat[cut]
    sides = np.delete(found.scan.spacing, axis) * grey.shape
    size = np.maximum(sides[::-1] * _PICTURE_PX / sides.max(), 1).astype(int).tolist()
    grey, warmth = (cv2.resize(plane[:: -1 if axis else 1], size) for plane in (grey, warmth))
    return overlaid(grey, warmth)


def overlaid(grey: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """RGB, from two planes that run from 0 to 1."""
    cover = 0.55 * heat[..., None]
    return (255 * grey[..., None] * (1 - cover) + colours(heat) * cover).astype(np.uint8)


def _captioned(picture: np.ndarray, lines: Sequence[str]) -> np.ndarray:
    height, width = picture.shape[:2]
    framed = np.pad(picture, ((0, 20 * len(lines) + 4), (0, _PICTURE_PX - width), (0, 0)))
    for row, line in enumerate(lines, start=1):
        origin, white = (6, height + 20 * row - 3), (255, 255, 255)
        cv2.putText(framed, line, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.5, white, 1, cv2.LINE_AA)
    return framed
