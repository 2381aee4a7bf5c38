"""`nas3d.evaluate`. Imports no torch."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

from nas3d.errors import Nas3dError
from nas3d.runtime.loading import load


def evaluate(
    bundle: str | Path,
    data: str | Path,
    labels: str | Path | None = None,
    *,
    submission: str | Path | None = None,
    backend: str | None = None,
    threads: int | None = None,
) -> dict[str, Any]:
    """The task's figures on `data`, less what the model was trained or chosen on.

    With `submission`, a stereo bundle writes the files for a benchmark's server there instead.
    """
    model = load(bundle, backend, threads, check=False)
    if (task := model.manifest["task"]) == "ct":
        from nas3d.tasks.ct_evaluation import evaluate_ct

        if submission:
            raise Nas3dError(f"{bundle} is a CT bundle, and submissions are for stereo")
        figures = evaluate_ct(model, Path(data), Path(labels) if labels else None)
    elif labels:
        raise Nas3dError(f"{bundle} is a stereo bundle, which takes no sheet of labels")
    elif submission:
        from nas3d.tasks.stereo_submission import write_submission

        count = write_submission(model, Path(data), Path(submission))
        figures = {"submission": str(submission), "maps": count}
    else:
        from nas3d.tasks.stereo_evaluation import evaluate_stereo

        figures = evaluate_stereo(model, Path(data))
    return {"task": task} | figures | {"ran_on": asdict(model.target)}
