"""A CT bundle as a function from a scan to class probabilities."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from nas3d.artifacts.bundle import Bundle
from nas3d.artifacts.files import check_file
from nas3d.backends.model import Model, Predicted
from nas3d.ct.calibration import Calibration
from nas3d.ct.cam.geometry import Geometry
from nas3d.ct.cohort.labels import positive_class
from nas3d.ct.likeness import ranges_from_field, require_likeness, traits_of
from nas3d.ct.preprocessing import Preprocessing, Survey, check_kind
from nas3d.ct.scans.files import read_scan, scan_files
from nas3d.ct.scans.scan import Scan
from nas3d.ct.sheets import write_sheet
from nas3d.errors import Nas3dError

if TYPE_CHECKING:
    from nas3d.ct.evaluation import ScansResult

log = logging.getLogger("nas3d")


@dataclass(frozen=True, eq=False)
class Diagnosis:
    prediction: str
    probabilities: dict[str, float]
    """At the prevalence of the model's cohort."""
    scan: Scan
    survey: Survey
    volume: np.ndarray
    """The network's input, (1, 1, D, H, W)."""
    maps: np.ndarray
    """Each class's evidence, (classes, d, h, w)."""


class PredictedScans(Predicted):
    rows: list[dict[str, object]]


def network_input(steps: Preprocessing, source: str | Path) -> tuple[Scan, Survey, np.ndarray]:
    scan = read_scan(source, steps.series)
    for note in scan.notes:
        log.warning("%s: %s", source, note)
    survey = Survey.of(scan)
    check_kind(survey, steps.kind, source)
    return scan, survey, steps.from_grid(steps.to_grid(scan, survey)).astype(np.float32)[None, None]


class CtModel(Model):
    def __init__(
        self, bundle: Bundle, backend: str | None, threads: int | None, **options: Any
    ) -> None:
        super().__init__(bundle, backend, threads, **options)
        stored = cast(Mapping[str, Any], self.manifest)
        self.preprocessing = Preprocessing.from_stored(stored["preprocessing"])
        self.classes: list[str] = stored["classes"]
        self.synthetic: bool = stored["synthetic"]
        self.mirrored: bool = stored["mirrored"]
        if "calibration" in stored:
            self.positive: str | None = stored["positive"]
            self.calibration = Calibration(**stored["calibration"])
            self.geometry = Geometry(**stored["map_geometry"])
        else:  # format 1
            self.positive = positive_class(self.classes)
            self.calibration = Calibration.neutral(len(self.classes))
            cells, centred = bundle.check()["cam"].shape[2:], stored["centred_maps"]
            self.geometry = Geometry.of_halvings(self.size, cells, centred, self.mirrored)
        self._ranges = stored.get("traits", {})
        if not self._ranges:
            self._ranges = {} if self.synthetic else ranges_from_field(self.preprocessing)

    def __call__(self, source: str | Path) -> Diagnosis:
        """Refuses a scan that is unlike those that the model learnt from."""
        scan, survey, volume = network_input(self.preprocessing, source)
        require_likeness(traits_of(scan, survey), self._ranges, source)
        outputs = self.runner({"volume": volume})
        probabilities = self.calibration.probabilities(outputs["logits"][0])
        prediction = self.classes[np.argmax(probabilities / self.calibration.thresholds)]
        by_class = dict(zip(self.classes, probabilities.tolist(), strict=True))
        return Diagnosis(prediction, by_class, scan, survey, volume, outputs["cam"][0])

    def predict_files(
        self,
        sources: Sequence[str | Path],
        out: str | Path,
        overwrite: bool = False,
        **options: Any,
    ) -> PredictedScans:
        """Write a CSV row for each scan, in order. If any is unusable, its `error` says why."""
        self.refuse(options)
        files = (file for source in sources for file in (Path(source), *scan_files(source)))
        check_file(Path(out), overwrite, [self.bundle.folder, *files], b"scan,prediction,")
        rows, errors = [], []
        for source in sources:
            row: dict[str, object] = {"scan": str(source), "prediction": ""}
            row |= {f"p_{name}": "" for name in self.classes}
            try:
                found = self(source)
                row["prediction"] = found.prediction
                row |= {f"p_{name}": round(p, 6) for name, p in found.probabilities.items()}
            except (Nas3dError, OSError) as error:
                row["error"] = str(error)
                errors.append(str(error))
            rows.append(row)
        if len(errors) == len(rows):
            raise Nas3dError(errors[0])
        write_sheet(Path(out), rows)
        ran_on = self.target.record()
        return PredictedScans(
            out=str(out), count=len(rows), errors=errors, rows=rows, ran_on=ran_on
        )

    def evaluate(
        self,
        data: Path,
        labels: str | Path | None = None,
        positive: str | None = None,
        **options: Any,
    ) -> ScansResult:
        from nas3d.ct.evaluation import evaluate_scans  # scikit-learn is slow to import

        self.refuse(options)
        return evaluate_scans(self, data, Path(labels) if labels else None, positive)
