"""A stereo bundle as a function from two views, of any size, to disparity and depth."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from nas3d.amounts import parse_amount
from nas3d.artifacts.bundle import Bundle
from nas3d.backends.model import Model, Predicted
from nas3d.backends.runner import Feeds
from nas3d.errors import Nas3dError
from nas3d.stereo.camera.assembly import METRES
from nas3d.stereo.camera.camera import Camera, Early
from nas3d.stereo.camera.formats import Calib, calibration_files, read_calibration
from nas3d.stereo.camera.frames import Frame, Frames
from nas3d.stereo.evaluation import evaluate_pairs
from nas3d.stereo.evidence import without_evidence
from nas3d.stereo.frame_files import write_frames
from nas3d.stereo.images import as_views
from nas3d.stereo.prediction import MIN_CONFIDENCE, Prediction
from nas3d.stereo.result_folder import OUTPUTS, result_folder
from nas3d.stereo.submission import write_submission

VIEWS = ("left", "right")
log = logging.getLogger("nas3d")


class PredictedFrames(Predicted, total=False):
    frames: int
    problems: dict[str, str]
    """Why frames have no depth, by their names."""
    size: tuple[int, ...]


class StereoModel(Model):
    def __init__(
        self,
        bundle: Bundle,
        backend: str | None,
        threads: int | None,
        *,
        calib: Calib = None,
        focal: float | str | None = None,
        baseline: str | None = None,
        principal: str | Sequence[float] | None = None,
        zoom: float | None = None,
        max_depth: float | str | None = None,
        resized: bool = False,
        rectified: bool = False,
        check: bool = True,
        min_confidence: float | None = None,
    ) -> None:
        self.min_confidence = MIN_CONFIDENCE if min_confidence is None else min_confidence
        if not 0 <= self.min_confidence <= 1:
            raise Nas3dError(f"min confidence must be from 0 to 1, not {min_confidence}")
        self.max_depth_m = math.inf
        if max_depth is not None:
            self.max_depth_m = parse_amount(max_depth, "max depth", {"": 1, **METRES}, "8m")
        calibration = read_calibration(calib, focal, baseline, rectified, principal)
        self.camera = Camera(calibration, resized, rectified, check, zoom or 1)
        super().__init__(bundle, backend, threads)
        self.max_disparity: int = self.manifest["preprocessing"]["max_disparity"]
        self._calibration_files, self._told = calibration_files(calib), False

    def __call__(self, left: np.ndarray, right: np.ndarray) -> Prediction:
        """Views of (H, W, 3) in RGB order, or (H, W) grey. One call at a time.

        Once a frame has passed the camera check, a bad one raises nothing: it has a `problem`.
        """
        return self._frame(left, right)

    def _frame(self, left: np.ndarray, right: np.ndarray, early: Early | None = None) -> Prediction:
        try:
            return self._predict(as_views(left, right), early)
        except Nas3dError as error:
            if not self.camera.proven:
                raise
            return self.without_depth(str(error))

    @property
    def shrink(self) -> float:
        """The scale at which the graph sees the camera's views."""
        return float(min(1, *np.divide(self.size, self.camera.size or self.size)))

    def without_depth(self, problem: str) -> Prediction:
        """In place of a frame that could not be matched."""
        size = self.camera.size or self.size
        disparity, confidence = np.zeros((2, *size), np.float32)
        left = np.zeros((*size, 3), np.uint8)
        return Prediction(disparity, confidence, left, self.camera.rig, problem=problem)

    def _predict(self, views: Sequence[np.ndarray], early: Early | None = None) -> Prediction:
        camera, raw = self.camera, self.camera.take(views)
        if checked := camera.is_due():
            camera.inspect(raw, self.shrink, self.max_disparity)
        views = camera.rectify(raw, early)
        disparity, confidence = self._match(views)
        if camera.has_collapsed(level := float(confidence[::8, ::8].mean())) and not checked:
            camera.inspect(raw, self.shrink, self.max_disparity)
            if camera.changes_views:  # its drift may have changed
                disparity, confidence = self._match(views := camera.rectify(raw, early))
            checked = True
        if checked:
            camera.settle(level)
        if camera.rig and camera.rig.outside is not None:
            confidence[camera.rig.outside] = 0
        sighted = confidence[::8, ::8].any() or confidence.any()
        problem = None if sighted else "the views hold no evidence of depth"
        limits = self.min_confidence, self.max_depth_m
        return Prediction(disparity, confidence, views[0].copy(), camera.rig, *limits, problem)

    def _match(self, views: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        height, width = views[0].shape[:2]
        rows, columns = fill(self.runner.inputs, views)
        outputs = self.runner(self.runner.inputs)
        disparity, confidence = (
            outputs[name][0, 0, :rows, :columns] for name in ("disparity", "confidence")
        )
        if (rows, columns) != (height, width):
            if not self._told:
                self._told = True
                sizes = height, width, *self.size
                log.warning("a %dx%d pair is scaled down to fit this %dx%d bundle", *sizes)
            disparity = cv2.resize(
                disparity * np.float32(width / columns),
                (width, height),
                interpolation=cv2.INTER_NEAREST_EXACT,
            )
            confidence = cv2.resize(confidence, (width, height))
        np.copyto(confidence, 0, where=without_evidence(views, disparity))
        return disparity, confidence

    def stream(self, sources: Sequence[str | Path]) -> Iterator[tuple[str, Prediction]]:
        """Each frame's name and prediction, from a left and a right source or one with both."""
        return self._predictions(self.camera.frames(sources))

    def _predictions(self, frames: Frames) -> Iterator[tuple[str, Prediction]]:
        def prepare(frame: Frame) -> tuple[Frame, Early | None]:
            return frame, self.camera.rectify_early(frame.views)

        with closing(frames), closing(frames.prepared(prepare)) as items:
            for (name, views, problem), early in items:
                if views is None:
                    yield name, self.without_depth(str(problem))
                    continue
                if frames.kind == "image" and len(frames.titles) == 1:
                    self.camera.require_pair(views, frames.titles[0])
                if frames.kind == "image":
                    yield name, self._predict(views, early)
                else:
                    yield name, self._frame(*views, early)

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
        frames, inputs = (
            self.camera.frames(sources),
            [*map(Path, sources), *self._calibration_files],
        )
        predictions = itertools.islice(self._predictions(frames), limit)
        result = PredictedFrames(out=str(out), count=1, errors=[], ran_on=self.target.record())
        with closing(frames), result_folder(Path(out), overwrite, inputs) as folder:
            if frames.kind == "image":
                found = next(predictions)[1]
                folder.write("", found.files(outputs))
                return result | {"frames": 1, "size": found.disparity.shape}
            total = min(filter(None, (limit, frames.count)), default=None)
            count, problems = write_frames(
                folder, predictions, outputs, total, frames.kind == "camera"
            )
        return result | {"count": count, "frames": count, "problems": problems}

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
    targets = [feeds[name][0] for name in VIEWS]
    if targets[0].dtype != np.uint8:  # a graph of format 1 takes planes of floats
        targets = [target.transpose(1, 2, 0) for target in targets]
    size, room = views[0].shape[:2], targets[0].shape[:2]
    shrink = min(room[0] / size[0], room[1] / size[1], 1)
    rows, columns = (max(1, round(side * shrink)) for side in size)
    for target, view in zip(targets, views, strict=True):
        if shrink < 1:
            view = cv2.resize(view, (columns, rows), interpolation=cv2.INTER_AREA)
        if view.dtype != np.uint8:
            view = cv2.convertScaleAbs(view)
        target[:rows, :columns] = view
        target[:rows, columns:] = view[:, -1:]
        target[rows:] = target[rows - 1]
    return rows, columns
