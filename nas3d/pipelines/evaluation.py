"""`nas3d.evaluate`. Imports no torch."""

from __future__ import annotations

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
    backend: str | None = None,
    threads: int | None = None,
) -> Evaluation:
    """The task's metrics on `data`, less what the model was trained or chosen on.

    With `submission`, a stereo bundle writes the files for a benchmark's server there instead.
    `positive` names the class that sensitivity is about.
    """
    model = load(bundle, backend, threads, check=False)
    found = model.evaluate(Path(data), labels=labels, submission=submission, positive=positive)
    return cast(
        Evaluation, {"task": model.manifest["task"], **found, "ran_on": model.target.record()}
    )
