"""`nas3d.adapt`: fits a stereo supernet to a user's camera, with true disparities or without."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nas3d.artifacts.files import checksum, new_results, read_json, write_atomically, write_json
from nas3d.artifacts.progress import progress
from nas3d.artifacts.run import RECORD, SHIPPED_RUN
from nas3d.datasets.stereo_layouts import find_pairs
from nas3d.datasets.stereo_pairs import PairFiles, split_by_scene
from nas3d.errors import Nas3dError
from nas3d.pipelines.search import run_search
from nas3d.runtime.camera.camera import Camera
from nas3d.runtime.camera.formats import Files, read_calibration
from nas3d.runtime.images import write_disparity, write_image
from nas3d.tasks.stereo_labels import Labeller
from nas3d.tasks.task import spread
from nas3d.train.config import SHIPPED_START, load_config
from nas3d.train.finished import TrainedRun
from nas3d.train.plan import pick_device, pick_precision, torch_threads

PAIRS, _INDEX = "pairs", "pairs.json"
_LABELLING_SHARE = 0.25
_LEAST_PAIRS, _MOST_PAIRS = 4, 2000
log = logging.getLogger("nas3d")


def adapt(
    data: str | Path,
    out: str | Path,
    *,
    run: str | Path | None = None,
    truth: bool = True,
    calib: Files = None,
    resized: bool = False,
    check: bool = True,
    **overrides: Any,
) -> dict[str, Any]:
    """Fine-tune the shipped supernet, or that of `run`, into the run `out`. It resumes.

    Unless all pairs have true disparities and `truth` allows them, the supernet labels them itself.
    `overrides` replace keys of the config `adapt`, such as `minutes`.
    """
    started, folder, source = time.monotonic(), Path(out), Path(data)
    start = TrainedRun.open(SHIPPED_RUN if run is None else Path(run))
    if start.config.task != "stereo":
        raise Nas3dError(f"{run} is not a stereo run")
    pairs = [pair for pair in find_pairs(source, truth=False) if not pair.for_testing]
    with_truth = [pair for pair in pairs if pair.truth] if truth else []
    if len({pair.scene for pair in with_truth or pairs}) < 2:
        raise Nas3dError(f"{source} needs pairs of at least two scenes, as one must be held out")
    if with_truth and calib:
        raise Nas3dError(f"{source} has true disparities, so its views are rectified: omit --calib")
    if 0 < len(with_truth) < len(pairs):
        log.warning("%d pairs have no truth, and are left out", len(pairs) - len(with_truth))

    keys = {name: getattr(start.config, name) for name in ("space", "space_options")}
    keys |= {"pinned": start.config.pinned, "start": SHIPPED_START if run is None else str(run)}
    keys |= {"data": source, "photometric": 0} if with_truth else {"data": folder / PAIRS}
    keys |= overrides
    config = load_config("adapt", keys)[0]
    camera = Camera(read_calibration(calib), resized, check=check)
    if with_truth:
        for pair in spread(with_truth, 3):
            _checked(camera, pair)
    elif (folder / PAIRS / _INDEX).exists():
        if read_json(folder / PAIRS / _INDEX, {"of": list})["of"] != _identity(pairs):
            raise Nas3dError(f"{folder} was started with other data: name a new folder")
    elif (folder / RECORD).exists():
        raise Nas3dError(f"{folder} holds another run: name a new folder")
    else:
        seconds = 60 * _LABELLING_SHARE * (config.minutes or 10)
        device = pick_device(config)
        brief = pick_precision(config, start.task, device) == "bf16"
        with torch_threads(config.threads), torch.autocast(device.type, torch.bfloat16, brief):
            labeller = Labeller(start.task, start.space, device)
            _label(pairs, folder / PAIRS, camera, labeller, seconds)
    result = run_search("adapt", folder, keys, started)
    return result | {"labels": "true" if with_truth else "model-labelled"}


def _checked(camera: Camera, pair: PairFiles) -> Sequence[np.ndarray]:
    try:
        views = camera.rectify(pair.views())[1]
        camera.watch(views, 1.0, 10**4)
    except Nas3dError as error:
        raise Nas3dError(f"{pair.left}: {error}") from error
    return views


def _identity(pairs: list[PairFiles]) -> list[str]:
    return [checksum(pair.left) for pair in spread(pairs, 16)]


def _label(
    pairs: list[PairFiles], folder: Path, camera: Camera, labeller: Labeller, seconds: float
) -> None:
    """As many pairs as `seconds` allow, from all over the recording, with their scenes' order."""
    order = np.random.default_rng(0).permutation(len(pairs))[:_MOST_PAIRS].tolist()
    last = pairs.index(split_by_scene(pairs, 0.01)[1][0])
    order, deadline = list(dict.fromkeys([0, last, *order])), time.monotonic() + seconds
    names = ("left", "right", "disparity")
    with new_results(folder, (*names, _INDEX), overwrite=None) as draft:
        for name in names:
            (draft / name).mkdir()
        for done, index in enumerate(progress("labelling", len(order), items=order), start=1):
            pair = pairs[index]
            views = _checked(camera, pair)
            for name, view, file in zip(names, views, (pair.left, pair.right), strict=False):
                if camera.rectifies:
                    write_image(draft / name / f"{index:06}.png", view.astype(np.uint8))
                else:  # the same bytes, by which `evaluate` knows what was trained on
                    write_atomically(draft / name / f"{index:06}{file.suffix}", file.read_bytes())
            write_disparity(draft / "disparity" / f"{index:06}.pfm", labeller(*views))
            if done >= _LEAST_PAIRS and time.monotonic() > deadline:
                break
        write_json(draft / _INDEX, {"of": _identity(pairs)})
