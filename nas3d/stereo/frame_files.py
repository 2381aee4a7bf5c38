"""Writes a stream's predictions while the next ones are computed."""

from __future__ import annotations

import logging
import tempfile
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

from nas3d.artifacts.progress import progress
from nas3d.errors import Nas3dError
from nas3d.stereo.prediction import Prediction
from nas3d.stereo.result_folder import OUTPUTS, ResultFolder

_WRITERS = 2
_VIDEO_FPS = 20
log = logging.getLogger("nas3d")


def write_frames(
    folder: ResultFolder,
    predictions: Iterable[tuple[str, Prediction]],
    outputs: Sequence[str] | None,
    total: int | None,
    endless: bool,
) -> tuple[int, dict[str, str]]:
    """Returns the number of frames, and the problems of those that have no depth.

    Ctrl-C is the proper end of an `endless` stream.
    """
    folder.require_no_other_frames()
    each = None if outputs is None else [name for name in outputs if name != "video"]
    count, problems = 0, {}
    writing: deque[Future[None]] = deque()

    def write(name: str, prediction: Prediction) -> None:
        if files := prediction.files(each):
            folder.write(name, files)

    with (
        tempfile.TemporaryDirectory() as scratch,
        ThreadPoolExecutor(_WRITERS) as writers,
        progress("frames", total) as bar,
    ):
        video = _Video(Path(scratch, OUTPUTS["video"])) if "video" in (outputs or ()) else None
        try:
            for name, prediction in predictions:
                if prediction.problem:
                    log.warning("frame %s has no depth: %s", name, prediction.problem)
                    problems[name] = prediction.problem
                writing.append(writers.submit(write, name, prediction))
                if video:
                    video.add(prediction)
                if len(writing) > _WRITERS:
                    writing.popleft().result()
                count += 1
                bar.update()
        except KeyboardInterrupt:
            if not endless:
                raise
        for written in writing:
            written.result()
        if video and count:
            folder.write("", {OUTPUTS["video"]: video.finish()})
    return count, problems


class _Video:
    """The left view above its disparity, whose colours keep the first good frame's scale."""

    def __init__(self, path: Path) -> None:
        self._path, self._writer, self._size = path, cv2.VideoWriter(), (0, 0)
        self._limits: tuple[float, float] | None = None

    def add(self, prediction: Prediction) -> None:
        if self._limits is None and not prediction.problem:
            self._limits = 0, 1.3 * float(np.percentile(prediction.disparity[::4, ::4], 99)) + 1
        picture = np.vstack([prediction.left.astype(np.uint8), prediction.picture(self._limits)])
        if not self._writer.isOpened():
            self._size = picture.shape[1] // 2 * 2, len(picture) // 2 * 2
            codec = cv2.VideoWriter.fourcc(*"mp4v")
            if not self._writer.open(str(self._path), codec, _VIDEO_FPS, self._size):
                raise Nas3dError("this OpenCV cannot write an MP4 video")
        self._writer.write(cv2.cvtColor(cv2.resize(picture, self._size), cv2.COLOR_RGB2BGR))

    def finish(self) -> bytes:
        self._writer.release()
        return self._path.read_bytes()
