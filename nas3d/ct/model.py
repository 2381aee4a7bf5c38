"""A CT bundle as a function from a scan to class probabilities."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from nas3d.artifacts.bundle import Bundle
from nas3d.artifacts.files import check_file
from nas3d.artifacts.progress import progress
from nas3d.backends.model import Model, Predicted
from nas3d.ct.cohort.labels import NO_FINDING
from nas3d.ct.heads import Head
from nas3d.ct.likeness import ranges_from_field, require_likeness, traits_of
from nas3d.ct.preprocessing import Preprocessing, Survey, check_kind
from nas3d.ct.scans.discovery import each_scan
from nas3d.ct.scans.files import read_scan, scan_files
from nas3d.ct.scans.scan import Scan
from nas3d.ct.sheets import write_sheet
from nas3d.errors import Nas3dError

if TYPE_CHECKING:
    from nas3d.ct.evaluation import ScansResult

_FEW = 8  # scans, which need no progress bar
log = logging.getLogger("nas3d")


@dataclass(frozen=True, eq=False)
class Diagnosis:
    prediction: str
    """A class; or, of several findings, those found, joined by semicolons."""
    probabilities: dict[str, float]
    """Of each class or finding, at the prevalence of the model's cohort."""
    scan: Scan
    survey: Survey
    volume: np.ndarray
    """The network's input, (1, 1, D, H, W)."""
    maps: np.ndarray
    """Each class's evidence, (classes, d, h, w). Of several findings, the first's two."""
    outputs: dict[str, np.ndarray]
    """The graph's."""

    def of(self, head: Head) -> np.ndarray:
        """The probabilities of its classes."""
        return head.calibration.probabilities(self.outputs[head.logits][0])

    def says(self, head: Head) -> str:
        return head.classes[np.argmax(head.margins(self.of(head)))]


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
        self.heads = Head.all_of(bundle)
        self.has_findings = "findings" in stored
        self._ranges = stored.get("traits", {})
        if not self._ranges:
            self._ranges = {} if self.synthetic else ranges_from_field(self.preprocessing)

    def __call__(self, source: str | Path) -> Diagnosis:
        """Refuses a scan that is unlike those that the model learnt from."""
        scan, survey, volume = network_input(self.preprocessing, source)
        require_likeness(traits_of(scan, survey), self._ranges, source)
        outputs = self.runner({"volume": volume})
        found = Diagnosis("", {}, scan, survey, volume, outputs["cam"][0], outputs)
        places = {name: self.place_of(name) for name in self.classes}
        probabilities = {name: float(found.of(head)[n]) for name, (head, n) in places.items()}
        said = [name for name in map(found.says, self.heads) if name in self.classes]
        return replace(found, prediction="; ".join(said) or NO_FINDING, probabilities=probabilities)

    def place_of(self, name: str) -> tuple[Head, int]:
        """The head that speaks of a class or finding, and its number among that head's classes."""
        if name not in self.classes:
            raise Nas3dError(f"unknown class '{name}'; the classes are {', '.join(self.classes)}")
        head = self.heads[self.classes.index(name) if self.has_findings else 0]
        return head, head.classes.index(name)

    def likeliest(self, found: Diagnosis) -> str:
        """The class or finding that most exceeds its threshold."""
        places = map(self.place_of, self.classes)
        return self.classes[np.argmax([head.margins(found.of(head))[n] for head, n in places])]

    def predict_files(
        self,
        sources: Sequence[str | Path],
        out: str | Path,
        overwrite: bool = False,
        **options: Any,
    ) -> PredictedScans:
        """Write a CSV row for each scan, in order. If any is unusable, its `error` says why."""
        self.refuse(options)
        files = [file for source in sources for file in (Path(source), *scan_files(source))]
        sources = [scan for source in sources for scan in each_scan(source)]
        check_file(Path(out), overwrite, [self.bundle.folder, *files], b"scan,prediction,")
        rows, errors = [], []
        for source in (
            progress("scoring scans", len(sources), items=sources)
            if len(sources) > _FEW
            else sources
        ):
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

    def evaluate(self, data: Path, **options: Any) -> ScansResult:
        from nas3d.ct.evaluation import Request, evaluate_scans  # scikit-learn is slow to import

        own = {field.name: options.pop(field.name, None) for field in fields(Request)}
        self.refuse(options)
        return evaluate_scans(self, data, Request(**own))
