"""Checks a map by hiding parts of the scan (Zeiler and Fergus, 2014), and replaces a wrong one.

A cell of a deep network sees much of the scan, so training can put its evidence far from the cause.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from nas3d.backends.runner import Feeds
from nas3d.ct.cam.geometry import Geometry
from nas3d.ct.heads import Head, MapCheck, class_evidence

Graph = Callable[[Feeds], Feeds]
_MOST_MACS = 6e10  # for all of one scan's passes
_VOXEL_MACS = 30  # what hiding and moving a voxel takes, in the time of so many
_PLACES = (3, 10)  # along each axis
_LOCAL_SHARE = 0.25  # if no one place holds this much of the evidence, hiding tells nothing
_FAITHFUL_SHARE = 0.8  # of the largest drop, which hiding a map's peak must reach
_CHECKED_SHARE = 1 / 12  # of each side: how far around a place a run's check hides
_PASSING_SHARE = 0.7  # of the checked scans
_SOLID = 0.03


class EvidenceMap(NamedTuple):
    cells: np.ndarray
    geometry: Geometry
    method: str

    def peak(self, size: Sequence[int]) -> list[int]:
        fine = self.geometry.spread(self.cells, list(map(np.arange, size)))
        return [int(place) for place in np.unravel_index(fine.argmax(), fine.shape)]


class Probe:
    """A (D, H, W) input, the evidence for class `index` in it, and what hiding a place costs."""

    def __init__(
        self, graph: Graph, head: Head, volume: np.ndarray, index: int, outputs: Feeds | None = None
    ) -> None:
        self.graph, self.head, self.volume, self.index = graph, head, volume, index
        outputs = outputs or graph({"volume": volume[None, None]})
        self.own = EvidenceMap(class_evidence(outputs[head.maps][0], index), head.geometry, "cam")
        self.evidence = self._evidence(outputs)

    def _evidence(self, outputs: Feeds) -> float:
        return float(class_evidence(outputs[self.head.logits][0], self.index))

    def drop(self, centre: Sequence[float], reach: np.ndarray) -> float:
        painted = hidden(self.volume, np.array(centre), reach)
        return self.evidence - self._evidence(self.graph({"volume": painted[None, None]}))

    def faithful_map(self, macs: float) -> EvidenceMap:
        """The network's own, unless it is one cell, or fails on this scan or the run's check.

        Only a whole-volume network's cells see so far that each of its maps has to be checked.
        """
        check, size = self.head.map_check, self.volume.shape
        failed = self.own.cells.size == 1 or (check is not None and not check["passed"])
        if self.evidence <= 0 and not failed:
            return self.own
        if check is not None and not failed and self.head.family != "whole":
            return self.own
        places = np.clip(
            (_MOST_MACS / (macs + _VOXEL_MACS * self.volume.size)) ** (1 / 3), *_PLACES
        )
        steps = np.maximum(2, np.ceil(np.divide(size, places)))
        centres = [
            np.arange((step - 1) / 2, side, step) for step, side in zip(steps, size, strict=True)
        ]
        drops = np.array([self.drop(centre, steps) for centre in itertools.product(*centres)])
        most = float(drops.max())
        if not failed and (
            most < _LOCAL_SHARE * self.evidence
            or self.drop(self.own.peak(size), steps) >= _FAITHFUL_SHARE * most
        ):
            return self.own
        cells = drops.reshape(list(map(len, centres))).astype(np.float32)
        cells *= np.clip(self.evidence / max(most, 1e-6), 0, 1 / _LOCAL_SHARE)
        return EvidenceMap(cells, Geometry(steps.tolist(), ((steps - 1) / 2).tolist()), "occlusion")


def check_maps(
    graph: Graph, head: Head, scans: Iterable[tuple[np.ndarray, int]]
) -> MapCheck | None:
    """Whether hiding a map's peak lowers the evidence more than hiding another part of the body.

    `scans` are inputs and their true classes. Those with no evidence for their class tell nothing.
    """
    rng, drops = np.random.default_rng(0), []
    for volume, index in scans:
        probe = Probe(graph, head, volume, index)
        if probe.evidence > 0 and probe.own.cells.max() > 0:
            reach, peak = (
                np.ceil(np.multiply(volume.shape, _CHECKED_SHARE)),
                probe.own.peak(volume.shape),
            )
            others = rng.integers(volume.shape, size=(256, 3))
            apart = (np.abs(others - peak) > 2 * reach).any(1)
            other = others[np.argmax(2 * apart + (volume[tuple(others.T)] > _SOLID))]
            drops.append((probe.drop(peak, reach), probe.drop(other, reach)))
    if not drops:
        return None
    at_peak, elsewhere = np.transpose(drops)
    passed = (at_peak > elsewhere).mean() >= _PASSING_SHARE and at_peak.mean() > elsewhere.mean()
    means = (round(float(each.mean()), 3) for each in (at_peak, elsewhere))
    return MapCheck(
        scans=len(drops), at_peak=next(means), elsewhere=next(means), passed=bool(passed)
    )


def hidden(volume: np.ndarray, centre: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """With the box within `reach` of `centre` painted like what is around it."""

    def box(half: np.ndarray) -> tuple[slice, ...]:
        starts, stops = (centre - half + 0.5).clip(0).astype(int), (centre + half + 1.5).astype(int)
        return tuple(map(slice, starts, stops))

    painted = volume.copy()
    painted[box(reach)] = np.nan
    around = painted[box(1.5 * reach + 1)]
    around = around[(slice(None, None, 1 + int((around.size / 2**15) ** (1 / 3))),) * 3]
    painted[box(reach)] = 0 if np.isnan(around).all() else np.nanpercentile(around, 25)
    return painted
