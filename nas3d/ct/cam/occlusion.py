"""Checks a map by hiding parts of the scan (Zeiler and Fergus, 2014), and replaces a wrong one.

A cell of a deep network sees much of the scan, so training can put its evidence far from the cause.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nas3d.ct.cam.geometry import Geometry
from nas3d.ct.model import CtModel

_MOST_MACS = 6e10  # for all of one scan's passes
_PASSES = (64, 1000)
_LOCAL_SHARE = 0.25  # if no one place holds this much of the evidence, hiding tells nothing
_FAITHFUL_SHARE = 0.8  # of the largest drop, which hiding a map's peak must reach


class EvidenceMap(NamedTuple):
    cells: np.ndarray
    geometry: Geometry
    method: str


def class_evidence(maps: np.ndarray, index: int) -> np.ndarray:
    """What all classes' maps or logits share cannot change the prediction, so it is taken away."""
    return maps[index] - maps.mean(0)


def faithful_map(model: CtModel, volume: np.ndarray, index: int) -> EvidenceMap:
    """For class `index` in a (D, H, W) input: the network's own, unless that fails."""
    outputs = model.runner({"volume": volume[None, None]})
    own = EvidenceMap(class_evidence(outputs["cam"][0], index), model.geometry, "cam")
    if (whole := float(class_evidence(outputs["logits"][0], index))) <= 0:
        return own
    passes = np.clip(_MOST_MACS / max(model.manifest["macs"], 1), *_PASSES)
    step = max(2, int(np.ceil((volume.size / passes) ** (1 / 3))))

    def drop(centre: Sequence[float]) -> float:
        logits = model.runner({"volume": _hidden(volume, centre, step)[None, None]})["logits"]
        return whole - float(class_evidence(logits[0], index))

    fine = own.geometry.spread(own.cells, list(map(np.arange, volume.shape)))
    at_peak = drop(np.array(np.unravel_index(fine.argmax(), fine.shape)).tolist())
    centres = [np.arange((step - 1) / 2, side, step) for side in volume.shape]
    drops = np.reshape([drop(c) for c in itertools.product(*centres)], list(map(len, centres)))
    if drops.max() < _LOCAL_SHARE * whole or at_peak >= _FAITHFUL_SHARE * drops.max():
        return own
    cells = (drops * whole / drops.max()).astype(np.float32)
    return EvidenceMap(cells, Geometry([step] * 3, [(step - 1) / 2] * 3), "occlusion")


def _hidden(volume: np.ndarray, centre: Sequence[float], reach: int) -> np.ndarray:
    """With the cube within `reach` of `centre` painted like what is around it."""

    def cube(half: float) -> tuple[slice, ...]:
        return tuple(slice(max(0, int(x - half + 0.5)), int(x + half + 1.5)) for x in centre)

    painted = volume.copy()
    painted[cube(reach)] = np.nan
    around = painted[cube(1.5 * reach + 1)]
    painted[cube(reach)] = 0 if np.isnan(around).all() else np.nanpercentile(around, 25)
    return painted
