"""Both main jobs on built-in data: scikit-image's real stereo pair, and synthetic phantoms."""

from __future__ import annotations

import itertools
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

import nas3d
from nas3d.artifacts.files import check_free
from nas3d.datasets.bundled import motorcycle
from nas3d.datasets.phantoms import phantom
from nas3d.errors import needing_train_extra
from nas3d.runtime.prediction import OUTPUTS
from nas3d.runtime.scan_files import write_map
from nas3d.runtime.sgbm import Sgbm
from nas3d.runtime.stereo_metrics import disparity_errors
from nas3d.runtime.timing import time_in_turn

_UNSEEN_PHANTOM = (1, 0)  # the search makes its phantoms from seed 0


def run_demo(out: Path | None, latency: str, ct_minutes: float) -> dict[str, Any]:
    if out is None:
        names = (Path(f"demo-{n}" if n > 1 else "demo") for n in itertools.count(1))
        out = next(name for name in names if not name.exists())
    check_free(out, ("bundle", "ct", *OUTPUTS.values()), overwrite=None)
    result = {"out": str(out)} | _stereo(out, latency)
    return result | ({"ct": _ct(out / "ct", ct_minutes)} if ct_minutes else {})


def _ct(out: Path, minutes: float) -> dict[str, Any]:
    search = nas3d.search("ct", out / "run", minutes=minutes)
    scan, lesion = phantom(np.random.default_rng(_UNSEEN_PHANTOM), lesion=True)
    write_map(out / "synthetic.nii.gz", scan.voxels, scan)
    cam = nas3d.cam(out / "run/bundle", out / "synthetic.nii.gz", out / "cam", target="lesion")
    hit = bool(cam["peak_voxel"] and lesion[tuple(cam["peak_voxel"][::-1])])
    return {"search": search, "cam": cam, "peak_in_lesion": hit}


def _stereo(out: Path, latency: str) -> dict[str, Any]:
    with needing_train_extra("demo"):
        left, right, truth, _ = motorcycle()
    nas3d.extract(out / "bundle", latency=latency, size=truth.shape, backend="cpu")
    model, sgbm = nas3d.load(out / "bundle", "cpu", check=False), Sgbm()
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
        name: disparity_errors(maps[name], truth) | asdict(times)
        for name, times in time_in_turn(calls, rounds=15).items()
    }
    return {"size": truth.shape} | asdict(model.target) | rows
