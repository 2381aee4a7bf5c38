"""`nas3d.evaluate`. Imports no torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict, cast

from nas3d.artifacts.bundle import TargetRecord
from nas3d.pipelines.loading import load


class Evaluation(TypedDict):
    """Each `kind` adds its own fields."""

    task: str
    kind: str
    ran_on: TargetRecord


def evaluate(
    bundle: str | Path,
    data: str | Path,
    labels: str | Path | None = None,
    *,
    submission: str | Path | None = None,
    positive: str | None = None,
    patient_column: str | None = None,
    path_column: str | None = None,
    label_column: str | Sequence[str] | None = None,
    label_map: Mapping[str, str] | None = None,
    lesions: str | Path | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    backend: str | None = None,
    threads: int | None = None,
) -> Evaluation:
    """The task's metrics on `data`, less what the model was trained or chosen on.

    With `submission`, a stereo bundle writes the files for a benchmark's server there instead.
    The other options are for CT. `positive` names the class that sensitivity is about, and the
    `_column` options and `label_map` are as for `cohort`. Maps are scored against `lesions`. The
    folder `out` gets each patient's prediction, and a report.
    """
    model = load(bundle, backend, threads, check=False)
    found = model.evaluate(
        Path(data),
        labels=labels,
        submission=submission,
        positive=positive,
        patient_column=patient_column,
        path_column=path_column,
        label_column=label_column,
        label_map=label_map,
        lesions=lesions,
        out=out,
        overwrite=overwrite,
    )
    return cast(
        Evaluation, {"task": model.manifest["task"], **found, "ran_on": model.target.record()}
    )
