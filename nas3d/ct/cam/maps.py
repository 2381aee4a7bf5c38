"""Class activation maps, from a network's coarse grid back to the scan's own."""

from __future__ import annotations

from pathlib import Path
from typing import TypedDict, cast

import numpy as np

from nas3d.artifacts.files import write_json
from nas3d.artifacts.images import write_image
from nas3d.ct.cam.occlusion import EvidenceMap, Probe
from nas3d.ct.cam.pictures import PLANES, plane_picture
from nas3d.ct.heads import Head
from nas3d.ct.model import CtModel, Diagnosis
from nas3d.ct.scans.nifti import write_nifti

FILES = (*(f"{plane}.png" for plane in PLANES), "cam.json", "cam.nii.gz")
_MAP_STEPS = 2**15 - 1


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


def strength(head: Head, evidence: np.ndarray) -> np.ndarray:
    """From 0 to 1, the same on every scan. Of two classes, 0.8 is evidence for odds of 9 to 1.

    `evidence` is overwritten.
    """
    evidence *= head.calibration.scale
    return np.tanh(evidence, out=evidence)


def faithful_map(model: CtModel, found: Diagnosis, name: str) -> EvidenceMap:
    """For the class or finding `name`."""
    head, index = model.place_of(name)
    probe = Probe(model.runner, head, found.volume[0, 0], index, found.outputs)
    return probe.faithful_map(model.manifest["macs"])


def on_scan(model: CtModel, found: Diagnosis, coarse: EvidenceMap) -> np.ndarray:
    """`coarse`'s positive part at the scan's upright voxels; 0 outside what the network saw."""
    places = []
    for corner, side, length, size in zip(
        *model.preprocessing.box(found.survey), found.survey.shape, model.size, strict=True
    ):
        share = (np.arange(length) + 0.5 - corner) / side
        places.append(np.where((share >= 0) & (share <= 1), share * size - 0.5, np.nan))
    return coarse.geometry.spread(coarse.cells, places)


def peak_of(heat: np.ndarray) -> list[int] | None:
    peak = np.unravel_index(heat.argmax(), heat.shape)
    return [int(place) for place in peak] if heat[peak] > 0 else None


def write_cam(
    model: CtModel, found: Diagnosis, name: str, coarse: EvidenceMap, folder: Path
) -> CamSummary:
    head, scan, heat = model.place_of(name)[0], found.scan, on_scan(model, found, coarse)
    peak, heat = peak_of(heat), strength(head, heat)
    unit = "voxels" if scan.axes_mm is None else "mm"
    voxel = model.preprocessing.box(found.survey)[1] / model.size * scan.spacing
    cell = (voxel * coarse.geometry.strides).round(1).tolist()
    summary = {
        "class": name,
        "prediction": found.prediction,
        "probabilities": found.probabilities,
        "positive_evidence": peak is not None,
        "peak_voxel": peak and scan.stored_voxel(peak)[::-1].tolist(),
        "method": coarse.method,
        "map_cells": list(coarse.cells.shape),
        "cell_size": cell,
        "cell_unit": unit,
        "synthetic": model.synthetic,
    }
    caption = [
        f"Evidence for {name}: probability {found.probabilities[name]:.2f}. "
        f"Predicted: {found.prediction}",
        f"Method: {coarse.method}, in cells of {' x '.join(map(str, cell))} {unit}"
        if peak
        else "No positive evidence",
        *(["Model trained on synthetic phantoms"] if model.synthetic else []),
    ]
    for axis, plane in enumerate(PLANES):
        through = peak or [side // 2 for side in heat.shape]
        picture = plane_picture(scan, heat, axis, through, head.window, caption)
        write_image(folder / f"{plane}.png", picture)
    write_nifti(folder / "cam.nii.gz", scan.as_stored(heat), scan, steps=_MAP_STEPS)
    write_json(folder / "cam.json", summary)
    return cast(CamSummary, summary)
