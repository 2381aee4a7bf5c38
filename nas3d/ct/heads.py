"""What a CT bundle says about one label: its classes, their calibration, and their maps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, cast

import numpy as np

from nas3d.artifacts.bundle import Bundle
from nas3d.ct.calibration import Calibration
from nas3d.ct.cam.geometry import Geometry
from nas3d.ct.cohort.labels import positive_class


class MapCheck(TypedDict):
    """How far hiding the map's peak, or another place, lowered validation scans' evidence."""

    scans: int
    at_peak: float
    elsewhere: float
    passed: bool


def output_names(finding: int) -> tuple[str, str]:
    """Of a graph's logits and maps for the finding of that number."""
    number = str(finding + 1) if finding else ""
    return f"logits{number}", f"cam{number}"


def class_evidence(values: np.ndarray, index: int) -> np.ndarray:
    """What all classes' maps or logits share cannot change the prediction, so it is taken away."""
    return values[index] - values.mean(0)


@dataclass(frozen=True)
class Head:
    classes: list[str]
    positive: str | None
    calibration: Calibration
    geometry: Geometry
    logits: str
    maps: str
    """With `logits`, the names of its outputs."""
    window: Sequence[float]
    """In which its pictures show the scan."""
    family: str = "whole"
    map_check: MapCheck | None = None

    @classmethod
    def all_of(cls, bundle: Bundle) -> list[Head]:
        """One, or one for each finding."""
        manifest = cast(Mapping[str, Any], bundle.manifest)
        steps = manifest["preprocessing"]
        if "calibration" not in manifest and "findings" not in manifest:  # format 1
            classes, cells = manifest["classes"], bundle.check()["cam"].shape[2:]
            centred, mirrored = manifest["centred_maps"], manifest["mirrored"]
            geometry = Geometry.of_halvings(steps["size"], cells, centred, mirrored)
            neutral, positive = Calibration.neutral(len(classes)), positive_class(classes)
            return [cls(classes, positive, neutral, geometry, *output_names(0), steps["window"])]
        return [
            cls(
                stored["classes"],
                stored["positive"],
                Calibration(**stored["calibration"]),
                Geometry(**stored["map_geometry"]),
                *output_names(number),
                stored.get("window", steps["window"]),
                stored.get("family", "whole"),
                stored.get("map_check"),
            )
            for number, stored in enumerate(manifest.get("findings", [manifest]))
        ]

    def margins(self, probabilities: np.ndarray) -> np.ndarray:
        """The prediction is the class with the largest."""
        return probabilities / self.calibration.thresholds
