"""Whether a scan is of its cohort's kind: the same part of the body, imaged the same way.

The traits are coarse and physical, and their limits are wide, so that other scanners pass.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy import ndimage

from nas3d.ct.preprocessing import Preprocessing, Survey
from nas3d.ct.scans.scan import Scan
from nas3d.errors import Nas3dError

Ranges = Mapping[str, Sequence[float]]
_SAMPLED_SLICES, _SAMPLED_PX = 24, 128
_WHOLE_BODY_PART_MM = 150


class _Trait(NamedTuple):
    """A scan may lie outside its cohort's range by `factor`, and by `slack` beyond that."""

    title: str
    factor: float
    slack: float
    unit: str = "%"


_TRAITS = {
    "length": _Trait("its length from head to foot", 2.2, 10, " mm"),
    "depth": _Trait("its extent from front to back", 2.2, 10, " mm"),
    "width": _Trait("its extent from side to side", 2.2, 10, " mm"),
    "air": _Trait("the share of air", 4, 5),
    "tissue": _Trait("the share of soft tissue in the body", 2.5, 5),
    "lung": _Trait("the share of lung and gas in the body", 3, 1.5),
    "bone": _Trait("the share of bone in the body", 3, 3),
    "dark": _Trait("the share of dark voxels", 3, 10),
    "smoothness": _Trait("the likeness of neighbouring voxels", 1.3, 20),
}


def traits_of(scan: Scan, survey: Survey) -> dict[str, float]:
    volume = scan.upright()
    slices = volume[:: 1 + len(volume) // _SAMPLED_SLICES]
    sample = slices[:, :: 1 + volume.shape[1] // _SAMPLED_PX, :: 1 + volume.shape[2] // _SAMPLED_PX]
    windowed = slices.clip(survey.window[0], survey.window[1])
    roughness = (
        np.diff(windowed, axis=2).var() / (2 * windowed.var() + 1e-12) if volume.shape[2] > 1 else 0
    )
    traits: dict[str, float] = {"smoothness": 100 * max(0, 1 - roughness)}
    if scan.axes_mm is not None:
        traits |= _extents(survey)
    if scan.units != "HU":
        low, high = survey.window
        traits["dark"] = 100 * (sample < low + (high - low) / 10).mean()
    else:
        body = sample[np.stack([_body(plane) for plane in sample])]
        traits["air"] = 100 * (sample < -700).mean()
        for name, low, high in (
            ("lung", -np.inf, -400),
            ("tissue", -200, 200),
            ("bone", 300, np.inf),
        ):
            traits[name] = 100 * ((body > low) & (body < high)).sum() / max(body.size, 1)
    return {name: round(float(value), 2) for name, value in traits.items()}


def _extents(survey: Survey) -> dict[str, float]:
    sides = np.subtract(survey.stop, survey.start) * survey.spacing
    return dict(zip(("length", "depth", "width"), sides.tolist(), strict=True))


def _body(plane: np.ndarray) -> np.ndarray:
    """The largest solid thing in a slice, with what it encloses, so without the table."""
    count, regions, stats, _ = cv2.connectedComponentsWithStats((plane > -500).astype(np.uint8))
    if count < 2:
        return np.zeros(plane.shape, bool)
    return ndimage.binary_fill_holes(regions == 1 + stats[1:, cv2.CC_STAT_AREA].argmax())


def ranges_of(cohort: Sequence[Mapping[str, float]]) -> dict[str, list[float]]:
    """Each trait's range in a cohort, less the few scans that may be there by mistake."""
    shared = [name for name in cohort[0] if all(name in traits for traits in cohort)]
    return {
        name: np.percentile([traits[name] for traits in cohort], (1, 99)).round(2).tolist()
        for name in shared
    }


def ranges_from_field(steps: Preprocessing) -> Ranges:
    """All that format 1, which stored no traits, tells of a cohort of whole scans in HU."""
    if steps.kind != "HU" or min(steps.field) < _WHOLE_BODY_PART_MM:
        return {}
    ranges = {name: [0.7 * side, side] for name, side in zip(_TRAITS, steps.field, strict=False)}
    return (
        ranges | {"smoothness": [80, 100]} | ({"air": [40, 100]} if steps.window[0] < -900 else {})
    )


def require_likeness(traits: Mapping[str, float], ranges: Ranges, source: object) -> None:
    unlike = []
    for name in (name for name in _TRAITS if name in traits and name in ranges):
        (title, factor, slack, unit), (low, high), value = _TRAITS[name], ranges[name], traits[name]
        if not low / factor - slack <= value <= high * factor + slack:
            unlike.append(f"{title} is {value:.0f}{unit}, against {low:.0f} to {high:.0f}{unit}")
    if unlike:
        raise Nas3dError(f"{source} is unlike the model's cohort: {'; '.join(unlike)}")
