"""A stereo bundle as a function from two views, of any size, to disparity and depth."""

from __future__ import annotations

import itertools
import logging
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from nas3d.artifacts.bundle import Bundle
from nas3d.artifacts.progress import progress
from nas3d.backends.model import Model, Predicted
from nas3d.backends.runner import Feeds
from nas3d.errors import Nas3dError
from nas3d.stereo.camera.camera import Camera
from nas3d.stereo.camera.formats import Files, calibration_files, read_calibration
from nas3d.stereo.camera.frames import Frames
from nas3d.stereo.evaluation import evaluate_pairs
from nas3d.stereo.evidence import without_evidence
from nas3d.stereo.images import as_views
from nas3d.stereo.prediction import MIN_CONFIDENCE, Prediction
from nas3d.stereo.result_folder import OUTPUTS, result_folder
from nas3d.stereo.submission import write_submission

VIEWS = ("left", "right")
_WRITERS = 2
log = logging.getLogger("nas3d")


class PredictedFrames(Predicted, total=False):
    frames: int
    size: tuple[int, ...]


class StereoModel(Model):
    def __init__(
        self,
        bundle: Bundle,
        backend: str | None,
        threads: int | None,
        *,
        calib: Files = None,
        focal: float | str | None = None,
        baseline: str | None = None,
        resized: bool = False,
        rectified: bool = False,
        check: bool = True,
        min_confidence: float | None = None,
    ) -> None:
        self.min_confidence = MIN_CONFIDENCE if min_confidence is None else min_confidence
        if not 0 <= self.min_confidence <= 1:
            raise Nas3dError(f"min confidence must be from 0 to 1, not {min_confidence}")
        calibration = read_calibration(calib, focal, baseline, rectified)
        super().__init__(bundle, backend, threads)
        self.camera, self._told = Camera(calibration, resized, rectified, check), False
        self._calibration_files = calibration_files(calib)

    def __call__(self, left: np.ndarray, right: np.ndarray) -> Prediction:
        """Views of (H, W, 3) in RGB order, or (H, W) grey. One call at a time."""
        rig, views = self.camera.rectify(as_views(left, right))
        height, width = views[0].shape[:2]
        rows, columns = fill(self.runner.inputs, views)
        outputs = self.runner(self.runner.inputs)
        disparity, confidence = (
            outputs[name][0, 0, :rows, :columns] for name in ("disparity", "confidence")
        )
        reach = self.manifest["preprocessing"]["max_disparity"]
        self.camera.watch(views, columns / width, reach, float(confidence[::8, ::8].mean()))
        if (rows, columns) != (height, width):
            if not self._told:
                self._told = True
                log.warning(
                    "a %dx%d pair is scaled down to fit this %dx%d bundle",
                    height,
                    width,
                    *self.size,
                )
            disparity = cv2.resize(
                disparity * np.float32(width / columns),
                (width, height),
                interpolation=cv2.INTER_NEAREST_EXACT,
            )
            confidence = cv2.resize(confidence, (width, height))
        confidence[without_evidence(views, disparity)] = 0
        return Prediction(disparity, confidence, views[0].copy(), rig, self.min_confidence)

    def stream(self, sources: Sequence[str | Path]) -> Iterator[tuple[str, Prediction]]:
        """Each frame's name and prediction. Two sources, or one with the views side by side."""
        return self._predictions(Frames(sources))

    def _predictions(self, frames: Frames) -> Iterator[tuple[str, Prediction]]:
        with closing(frames), closing(iter(frames)) as items:
            for name, views in items:
                if frames.kind == "image" and len(frames.titles) == 1:
                    self.camera.require_pair(views, frames.titles[0])
                yield name, self(*views)

    def predict_files(
        self,
        sources: Sequence[str | Path],
        out: str | Path,
        overwrite: bool = False,
        outputs: Sequence[str] | None = None,
        limit: int | None = None,
        **options: Any,
    ) -> PredictedFrames:
        """Write one pair's files into `out`, or each frame's into a folder of its own there."""
        self.refuse(options)
        if unknown := [name for name in outputs or () if name not in OUTPUTS]:
            raise Nas3dError(f"there is no output '{unknown[0]}'; there are {', '.join(OUTPUTS)}")
        frames, inputs = Frames(sources), [*map(Path, sources), *self._calibration_files]
        predictions = itertools.islice(self._predictions(frames), limit)
        result = PredictedFrames(out=str(out), count=1, errors=[], ran_on=self.target.record())
        with closing(frames), result_folder(Path(out), overwrite, inputs) as folder:
            if frames.kind == "image":
                found = next(predictions)[1]
                folder.write("", found.files(outputs))
                return result | {"frames": 1, "size": found.disparity.shape}
            folder.require_no_other_frames()

            def write(name: str, prediction: Prediction) -> None:
                folder.write(name, prediction.files(outputs))

            writing: deque[Future[None]] = deque()
            total = min(filter(None, (limit, frames.count)), default=None)
            with ThreadPoolExecutor(_WRITERS) as writers, progress("frames", total) as bar:
                try:
                    for name, prediction in predictions:
                        writing.append(writers.submit(write, name, prediction))
                        if len(writing) > _WRITERS:
                            writing.popleft().result()
                        result["count"] = result["frames"] = result.get("frames", 0) + 1
                        bar.update()
                except KeyboardInterrupt:
                    if frames.kind != "camera":  # which has no other end
                        raise
                for written in writing:
                    written.result()
        return result

    def evaluate(
        self, data: Path, submission: str | Path | None = None, **options: Any
    ) -> Mapping[str, object]:
        self.refuse(options)
        if submission:
            count = write_submission(self, data, Path(submission))
            return {"kind": "submission", "submission": str(submission), "maps": count}
        return evaluate_pairs(self, self.manifest, data)


def fill(feeds: Feeds, views: Sequence[np.ndarray]) -> tuple[int, int]:
    """Put the views, shrunk if need be, into the top left of the graph's inputs, and repeat their
    last row and column beyond. Returns the rows and columns that they take."""
    size, room = views[0].shape[:2], feeds["left"].shape[2:]
    shrink = min(room[0] / size[0], room[1] / size[1], 1)
    rows, columns = (max(1, round(side * shrink)) for side in size)
    for name, view in zip(VIEWS, views, strict=True):
        if shrink < 1:
            view = cv2.resize(view, (columns, rows), interpolation=cv2.INTER_AREA)
        tensor = feeds[name][0]
        for plane, channel in zip(tensor, cv2.split(view), strict=True):
            plane[:rows, :columns] = channel
        tensor[:, :rows, columns:] = tensor[:, :rows, columns - 1 : columns]
        tensor[:, rows:] = tensor[:, rows - 1 : rows]
    return rows, columns
