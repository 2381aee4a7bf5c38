"""The main job, on the real pair that comes with scikit-image."""

from __future__ import annotations

import itertools
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import cv2

import nas3d
from nas3d.artifacts.files import check_free
from nas3d.datasets.bundled import motorcycle
from nas3d.runtime.sgbm import Sgbm
from nas3d.runtime.stereo import FILES
from nas3d.runtime.stereo_metrics import disparity_errors
from nas3d.runtime.timing import time_in_turn


def run_demo(out: Path | None, latency: str) -> dict[str, Any]:
    extract = nas3d.extract  # first, as it says what to install if something is missing
    if out is None:
        names = (Path(f"demo-{n}" if n > 1 else "demo") for n in itertools.count(1))
        out = next(name for name in names if not name.exists())
    left, right, truth, _ = motorcycle()
    check_free(out, ("bundle", *FILES), overwrite=None)
    extract(out / "bundle", latency=latency, size=truth.shape)
    model, sgbm = nas3d.load(out / "bundle"), Sgbm()
    prediction = model(left, right)
    prediction.save(out)
    cv2.setNumThreads(model.target.threads)
    maps = {"nas3d": prediction.disparity, "sgbm": sgbm(left, right)}
    # SGBM is timed bare, without the padding and hole filling that its figures gain from.
    calls: dict[str, Any] = {
        "nas3d": partial(model, left, right),
        "sgbm": partial(sgbm.matcher.compute, left, right),
    }
    rows = {
        name: disparity_errors(maps[name], truth) | times
        for name, times in time_in_turn(calls, rounds=15).items()
    }
    return {"out": str(out), "size": truth.shape} | asdict(model.target) | rows
