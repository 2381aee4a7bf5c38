"""`nas3d.adapt`: fits a stereo supernet to a user's camera, with true disparities or without."""

from __future__ import annotations

import hashlib
import itertools
import logging
import math
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from nas3d.amounts import spread
from nas3d.artifacts.files import checksum, new_results, read_json, write_atomically, write_json
from nas3d.artifacts.images import write_image
from nas3d.artifacts.progress import progress
from nas3d.artifacts.run import RECORD
from nas3d.artifacts.seen import checksums
from nas3d.errors import Nas3dError
from nas3d.pipelines.results import ContinuedResult
from nas3d.pipelines.search import run_search
from nas3d.products import SHIPPED_RUN
from nas3d.stereo.camera.bags import is_bag
from nas3d.stereo.camera.camera import Camera
from nas3d.stereo.camera.formats import Calib, calibration_files, read_calibration
from nas3d.stereo.datasets.layouts import find_pairs
from nas3d.stereo.datasets.pairs import PairFiles, split_by_scene
from nas3d.stereo.images import write_disparity
from nas3d.stereo.labels import Labeller
from nas3d.stereo.model import VIEWS
from nas3d.train.config import SHIPPED_START, load_config
from nas3d.train.device import pick_device, pick_precision, torch_threads
from nas3d.train.finished import TrainedRun

PAIRS, _INDEX = "pairs", "pairs.json"
_LABELLING_SHARE = 0.25
_LEAST_PAIRS, _MOST_PAIRS = 4, 2000
_MOST_FRAMES, _LIVE_FRAMES = 300, 900
log = logging.getLogger("nas3d")


class AdaptResult(ContinuedResult):
    labels: str
    """Where they are from: "true" or "model-labelled"."""


def adapt(
    data: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    run: str | Path | None = None,
    truth: bool = True,
    calib: Calib = None,
    zoom: float | None = None,
    resized: bool = False,
    rectified: bool = False,
    check: bool = True,
    **overrides: Any,
) -> AdaptResult:
    """Fine-tune the shipped supernet, or that of `run`, into the run `out`. It resumes.

    `data` is a data set, or the one or two sources that `predict` takes.
    Unless all pairs have true disparities and `truth` allows them, the supernet labels them itself.
    `overrides` replace keys of the config `adapt`, such as `minutes`.
    """
    started, sources = time.monotonic(), [data] if isinstance(data, str | Path) else list(data)
    camera = Camera(read_calibration(calib), resized, rectified, check, zoom or 1)
    with tempfile.TemporaryDirectory() as scratch:
        pairs = _pairs(sources, camera, Path(scratch))
        return _adapt(
            pairs, Path(sources[0]), Path(out), run, truth, calib, camera, overrides, started
        )


def _pairs(sources: Sequence[str | Path], camera: Camera, scratch: Path) -> list[PairFiles]:
    """A data set's; or else a stream's frames, from all over it, written to `scratch`."""
    first = Path(sources[0])
    if (
        len(sources) == 1
        and first.is_dir()
        and not (is_bag(first) or any(first.glob("**/cam0/data")))
    ):
        try:
            return [pair for pair in find_pairs(first, truth=False) if not pair.for_testing]
        except Nas3dError:
            if {path.name for path in first.iterdir() if path.is_dir()} != {"left", "right"}:
                raise
    frames, pairs = camera.frames(sources), list[PairFiles]()
    step = math.ceil((frames.count or _LIVE_FRAMES) / _MOST_FRAMES)
    with closing(frames), closing(iter(frames)) as items:
        for _, views, _ in itertools.islice(items, 0, frames.count or _LIVE_FRAMES, step):
            if views is not None:
                left, right = (scratch / f"{side} view {len(pairs)}.png" for side in VIEWS)
                write_image(left, views[0].astype(np.uint8))
                write_image(right, views[1].astype(np.uint8))
                pairs.append(PairFiles(left.stem, left, right, None))
    return pairs


def _adapt(
    pairs: list[PairFiles],
    source: Path,
    folder: Path,
    run: str | Path | None,
    truth: bool,
    calib: Calib,
    camera: Camera,
    overrides: Mapping[str, Any],
    started: float,
) -> AdaptResult:
    start = TrainedRun.open(SHIPPED_RUN if run is None else Path(run))
    if start.config.task != "stereo":
        raise Nas3dError(f"{run} is not a stereo run")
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
    config, task = load_config("adapt", keys)
    if with_truth:
        for pair in spread(with_truth, 3):
            _checked(camera, pair)
    elif (folder / PAIRS / _INDEX).exists():
        stored = read_json(folder / PAIRS / _INDEX, {"of": list})  # format 1 has only "of"
        if not stored.items() <= _identity(pairs, calib).items():
            raise Nas3dError(f"{folder} was started with other data: name a new folder")
    elif (folder / RECORD).exists():
        raise Nas3dError(f"{folder} holds another run: name a new folder")
    else:
        seconds = 60 * _LABELLING_SHARE * (config.minutes or 10)
        device = pick_device(config)
        bf16 = pick_precision(config, start.task, device) == "bf16"
        with torch_threads(config.threads), torch.autocast(device.type, torch.bfloat16, bf16):
            labeller = Labeller(start.task, start.space, device)
            _label(pairs, folder / PAIRS, camera, labeller, seconds, _identity(pairs, calib))
    result = run_search(config, task, folder, started)
    return cast(AdaptResult, {**result, "labels": "true" if with_truth else "model-labelled"})


def _checked(camera: Camera, pair: PairFiles) -> Sequence[np.ndarray]:
    try:
        views = camera.take(pair.views())
        if camera.is_due():
            camera.inspect(views, 1.0, 10**4)
    except Nas3dError as error:
        raise Nas3dError(f"{pair.left}: {error}") from error
    return camera.rectify(views)


def _identity(pairs: list[PairFiles], calib: Calib) -> dict[str, object]:
    files = [view for pair in pairs for view in (pair.left, pair.right)] + calibration_files(calib)
    content = hashlib.sha256("".join(checksums(files)).encode()).hexdigest()
    return {"of": [checksum(pair.left) for pair in spread(pairs, 16)], "content": content}


def _label(
    pairs: list[PairFiles],
    folder: Path,
    camera: Camera,
    labeller: Labeller,
    seconds: float,
    identity: Mapping[str, object],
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
                if camera.changes_views:
                    write_image(draft / name / f"{index:06}.png", view.astype(np.uint8))
                else:  # the same bytes, by which `evaluate` knows what was trained on
                    write_atomically(draft / name / f"{index:06}{file.suffix}", file.read_bytes())
            write_disparity(draft / "disparity" / f"{index:06}.pfm", labeller(*views))
            if done >= _LEAST_PAIRS and time.monotonic() > deadline:
                break
        write_json(draft / _INDEX, identity)
