"""A CT bundle as a function from a scan to class probabilities."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nas3d.artifacts.bundle import Bundle
from nas3d.artifacts.files import check_free
from nas3d.artifacts.sheets import write_sheet
from nas3d.errors import Nas3dError
from nas3d.runtime.model import Model
from nas3d.runtime.preprocessing import Preprocessing, Survey, check_kind
from nas3d.runtime.scan import Scan
from nas3d.runtime.scan_files import read_scan

log = logging.getLogger("nas3d")


@dataclass(frozen=True, eq=False)
class Diagnosis:
    prediction: str
    probabilities: dict[str, float]
    """As if all classes were equally common, which is how the model was trained."""
    scan: Scan
    survey: Survey
    volume: np.ndarray
    """The network's input, (1, 1, D, H, W)."""
    maps: np.ndarray
    """Each class's evidence, (classes, d, h, w)."""


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits.astype(float) - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def network_input(steps: Preprocessing, source: str | Path) -> tuple[Scan, Survey, np.ndarray]:
    scan = read_scan(source)
    for note in scan.notes:
        log.warning("%s: %s", source, note)
    survey = Survey.of(scan)
    check_kind(survey, steps.kind, source)
    return scan, survey, steps.from_grid(steps.to_grid(scan, survey)).astype(np.float32)[None, None]


class CtModel(Model):
    def __init__(self, bundle: Bundle, backend: str | None, threads: int | None) -> None:
        super().__init__(bundle, backend, threads)
        self.preprocessing = Preprocessing.from_stored(self.manifest["preprocessing"])
        self.classes: list[str] = self.manifest["classes"]

    def __call__(self, source: str | Path) -> Diagnosis:
        scan, survey, volume = network_input(self.preprocessing, source)
        outputs = self.runner({"volume": volume})
        logits, maps = outputs["logits"], outputs["cam"]
        chances = softmax(logits[0])
        probabilities = dict(zip(self.classes, chances.tolist(), strict=True))
        return Diagnosis(
            self.classes[chances.argmax()], probabilities, scan, survey, volume, maps[0]
        )

    def predict_files(
        self, sources: Sequence[str | Path], out: str | Path, overwrite: bool = False
    ) -> dict[str, Any]:
        """Write a CSV row for each scan, in order. If any is unusable, its `error` says why."""
        if (out := Path(out)).is_dir():
            raise Nas3dError(f"{out} is a folder: name a CSV file")
        check_free(out.parent, [out.name], overwrite)
        rows = []
        for source in sources:
            row: dict[str, Any] = {"scan": str(source), "prediction": ""}
            row |= {f"p_{name}": "" for name in self.classes}
            try:
                found = self(source)
                row["prediction"] = found.prediction
                row |= {f"p_{name}": round(p, 6) for name, p in found.probabilities.items()}
            except (Nas3dError, OSError) as error:
                row["error"] = str(error)
            rows.append(row)
        if all("error" in row for row in rows):
            raise Nas3dError(rows[0]["error"])
        write_sheet(out, rows)
        return {"out": str(out), "rows": rows, "ran_on": asdict(self.target)}
