"""Both main jobs on built-in data: scikit-image's real stereo pair, and synthetic phantoms."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, cast

import cv2
import numpy as np

import nas3d
from nas3d.artifacts.bundle import TargetRecord
from nas3d.artifacts.files import check_free
from nas3d.backends.timing import time_in_turn
from nas3d.ct.cam.explain import CamResult
from nas3d.ct.scans.nifti import write_nifti
from nas3d.ct.scans.phantoms import phantom
from nas3d.errors import needing_extra
from nas3d.pipelines.results import SearchResult
from nas3d.stereo.datasets.bundled import motorcycle
from nas3d.stereo.metrics import disparity_errors
from nas3d.stereo.result_folder import OUTPUTS
from nas3d.stereo.sgbm import Sgbm

_PHANTOMS = 200
# A slow machine would learn nothing in the minutes that a fast one needs.
_FIXED_WORK: dict[str, Any] = {"steps": 500, "candidates": 1, "pinned": {"family": "local"}}
_UNSEEN_PHANTOM = (1, 0)  # the search makes its phantoms from seed 0


class CtDemo(TypedDict):
    search: SearchResult
    cam: CamResult
    peak_in_lesion: bool


class DemoResult(TargetRecord):
    out: str
    size: tuple[int, ...]
    nas3d: dict[str, float]
    sgbm: dict[str, float]
    ct: CtDemo | None


def run_demo(out: Path | None, latency: str, ct_minutes: float | None) -> DemoResult:
    if out is None:
        names = (Path(f"demo-{n}" if n > 1 else "demo") for n in itertools.count(1))
        out = next(name for name in names if not name.exists())
    check_free(out, ("bundle", "ct", *OUTPUTS.values()), overwrite=None)
    result = _stereo(out, latency)
    return result | {"ct": None if ct_minutes == 0 else _ct(out / "ct", ct_minutes)}


def _ct(out: Path, minutes: float | None) -> CtDemo:
    work = _FIXED_WORK if minutes is None else {"minutes": minutes}
    search = nas3d.search("ct", out / "run", phantoms=_PHANTOMS, k_fold=False, **work)
    scan, lesion = phantom(np.random.default_rng(_UNSEEN_PHANTOM), lesion=True, small=True)
    write_nifti(out / "synthetic.nii.gz", scan.voxels, scan)
    found = nas3d.cam(out / "run/bundle", out / "synthetic.nii.gz", out / "cam", target="lesion")
    cam = cast(CamResult, found)
    hit = bool(cam["peak_voxel"] and lesion[tuple(cam["peak_voxel"][::-1])])
    return {"search": search, "cam": cam, "peak_in_lesion": hit}


def _stereo(out: Path, latency: str) -> DemoResult:
    with needing_extra("demo"):
        left, right, truth, _ = motorcycle()
    nas3d.extract(out / "bundle", latency=latency, size=truth.shape, backend="cpu")
    model, sgbm = nas3d.load(out / "bundle", "cpu", check=False), Sgbm()
    prediction = model(left, right)
    prediction.save(out)
    cv2.setNumThreads(model.target.threads)
    maps = {"nas3d": prediction.disparity, "sgbm": sgbm(left, right).disparity}
    # SGBM is timed bare, without the padding and hole filling that its metrics gain from.
    calls: dict[str, Callable[[], object]] = {
        "nas3d": partial(model, left, right),
        "sgbm": partial(sgbm.matcher.compute, left, right),
    }
    rows = {
        name: disparity_errors(maps[name], truth) | asdict(times)
        for name, times in time_in_turn(calls, rounds=15).items()
    }
    return cast(DemoResult, {"out": str(out), "size": truth.shape} | model.target.record() | rows)
