"""Class activation maps, from a network's coarse grid back to the scan's own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from nas3d.artifacts.files import new_results, write_json
from nas3d.runtime.ct import CtModel, Diagnosis
from nas3d.runtime.images import write_image
from nas3d.runtime.preprocessing import resample
from nas3d.runtime.scan_files import write_map

PLANES = ("axial", "coronal", "sagittal")
FILES = (*(f"{plane}.png" for plane in PLANES), "cam.json", "cam.nii.gz")
_PICTURE_PX = 448
_BLUR = 0.6  # cells


def normalised(raw: np.ndarray) -> np.ndarray:
    """Positive evidence, as a share of the strongest; all zeros if there is none."""
    return raw.clip(0) / raw.max() if raw.max() > 0 else np.zeros_like(raw)


def class_evidence(maps: np.ndarray, index: int) -> np.ndarray:
    """What all classes' maps share cannot change the prediction, so it is taken away."""
    return maps[index] - maps.mean(0)


def cell_sides(model: CtModel, found: Diagnosis, cells: Sequence[int]) -> np.ndarray:
    """The size of one of a map's `cells`, in the scan's upright voxels."""
    strides = [2 ** math.ceil(math.log2(n / m)) for n, m in zip(model.size, cells, strict=True)]
    return model.preprocessing.box(found.survey)[1] / model.size * strides


def on_scan(model: CtModel, found: Diagnosis, coarse: np.ndarray) -> np.ndarray:
    """`coarse`'s positive part at the scan's upright voxels; 0 outside what the network saw."""
    corners, sides = model.preprocessing.box(found.survey)
    cell = cell_sides(model, found, coarse.shape)
    if model.manifest["mirrored"]:  # the cells lie evenly about the field's centre
        lags = (cell * coarse.shape - sides) / 2
    else:  # an odd kernel with a stride centres a cell on its first voxel, not on its middle
        lags = (cell - sides / model.size) / 2 * (not model.manifest["centred_maps"])
    matrices = []
    for axis, length in enumerate(found.survey.shape):
        inside = np.arange(length) + 0.5 - corners[axis]
        places = (inside + lags[axis]) / cell[axis]
        # A smooth kernel lets a peak fall between cells; linear ones pin it to a cell's centre.
        distances = places[:, None] - np.arange(coarse.shape[axis]) - 0.5
        seen = (inside >= 0) & (inside <= sides[axis])
        matrices.append(
            (np.exp(-0.5 * (distances / _BLUR) ** 2) * seen[:, None]).astype(np.float32)
        )
    return resample(coarse.clip(0), matrices)


def write_cam(
    model: CtModel, found: Diagnosis, name: str, raw: np.ndarray, out: Path, overwrite: bool
) -> dict[str, Any]:
    heat = on_scan(model, found, raw)
    positive = bool(heat.max() > 0)
    heat = normalised(heat)
    peak = np.unravel_index(heat.argmax(), heat.shape) if positive else np.array(heat.shape) // 2
    stored = found.scan.as_stored(heat)
    unit = "voxels" if found.scan.axes_mm is None else "mm"
    cell = (cell_sides(model, found, raw.shape) * found.scan.spacing).round(1).tolist()
    summary = {
        "class": name,
        "prediction": found.prediction,
        "probabilities": found.probabilities,
        "positive_evidence": positive,
        "peak_voxel": [int(i) for i in np.unravel_index(stored.argmax(), stored.shape)[::-1]]
        if positive
        else None,
        "map_cells": list(raw.shape),
        "cell_size": cell,
        "cell_unit": unit,
        "synthetic": model.manifest["synthetic"],
    }
    caption = [
        f"Map cells: {' x '.join(map(str, cell))} {unit}" if positive else "No positive evidence",
        *(["Model trained on synthetic phantoms"] if summary["synthetic"] else []),
    ]
    with new_results(out, FILES, overwrite) as draft:
        write_map(draft / "cam.nii.gz", stored, found.scan)
        for axis, plane in enumerate(PLANES):
            picture = _overlay(model, found, heat, axis, int(peak[axis]))
            write_image(draft / f"{plane}.png", _captioned(picture, caption))
        write_json(draft / "cam.json", summary)
    return summary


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
    cover = 0.55 * warmth[..., None]
    return (255 * grey[..., None] * (1 - cover) + colours(warmth) * cover).astype(np.uint8)


def _captioned(picture: np.ndarray, lines: Sequence[str]) -> np.ndarray:
    height, width = picture.shape[:2]
    framed = np.pad(picture, ((0, 20 * len(lines) + 4), (0, _PICTURE_PX - width), (0, 0)))
    for row, line in enumerate(lines, start=1):
        origin, white = (6, height + 20 * row - 3), (255, 255, 255)
        cv2.putText(framed, line, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.5, white, 1, cv2.LINE_AA)
    return framed
