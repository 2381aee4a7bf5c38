"""Pairs of views from images, folders, videos, cameras or recordings."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import cv2
import numpy as np

from nas3d.artifacts.files import naturally, plain_name
from nas3d.artifacts.images import IMAGE_SUFFIXES, decode
from nas3d.errors import Nas3dError
from nas3d.stereo.camera.recordings import Grab, open_recording
from nas3d.stereo.images import as_views

ItemT = TypeVar("ItemT")
_CAMERA = re.compile(r"(?:camera:|/dev/video)(\d{1,3})(?::(\d{1,5})x(\d{1,5}))?", re.IGNORECASE)
_SIDE = re.compile(r"(?<![a-z])(left|right|l|r|cam[01])(?![a-z])")

os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # failures raise our own error


class Frame(NamedTuple):
    name: str
    views: tuple[np.ndarray, np.ndarray] | None
    problem: str | None = None
    """Why it has no views."""


class _Source(NamedTuple):
    kind: str
    names: list[str] | None
    length: int | None
    grabs: Iterator[Callable[[], np.ndarray]]
    """Each step takes a frame at once, and leaves decoding it for later."""


class Frames:
    def __init__(self, sources: Sequence[str | Path], first_is_right: bool = False) -> None:
        """`first_is_right` is about a recording whose cameras have only numbers."""
        if len(sources) not in (1, 2):
            raise Nas3dError(
                f"a stereo bundle takes a left and a right source, or one with both side by side, "
                f"not {len(sources)}"
            )
        self.titles = list(map(str, sources))
        if len(sources) == 1 and all(Path(sources[0], side).is_dir() for side in ("left", "right")):
            self.titles = [str(Path(sources[0], side)) for side in ("left", "right")]
        self.count: int | None
        with ExitStack() as opened:
            if recording := open_recording(self.titles, opened):
                self.kind, self.count, self._grabs = "recording", recording.length, recording.frames
                self._order = -1 if recording.numbered and first_is_right else 1
            else:
                first, last = (own := [_open(title, opened) for title in self.titles])[0], own[-1]
                if first.kind != last.kind:
                    raise Nas3dError("{} and {} are not of one kind".format(*self.titles))
                if first.kind == "folder":
                    _require_partners(self.titles, first.names or [], last.names or [])
                self.kind, self.count, self._grabs = first.kind, first.length, self._in_step(own)
                self._order = 1
            self.close = opened.pop_all().close

    def __iter__(self) -> Generator[Frame, None, None]:
        return self.prepared(lambda frame: frame)

    def prepared(self, prepare: Callable[[Frame], ItemT]) -> Generator[ItemT, None, None]:
        """Files are read and prepared one frame ahead. A camera is not: its frame would age."""
        items = (prepare(frame) for frame in self._read())
        return items if self.kind in ("camera", "image") else _ahead(items)

    def _in_step(self, sources: list[_Source]) -> Iterator[tuple[str, Sequence[Grab]]]:
        names = sources[0].names
        for number, grabs in enumerate(itertools.zip_longest(*(s.grabs for s in sources))):
            if None in grabs:
                short, long = self.titles[:: 1 if grabs[0] is None else -1]
                raise Nas3dError(f"{short} ends after {number} frames, and {long} goes on")
            yield names[number] if names else f"{number:06}", grabs

    def _read(self) -> Generator[Frame, None, None]:
        """One frame that cannot be read does not end the others."""
        for name, grabs in self._grabs:
            where = "" if self.kind == "image" else f", frame {name},"
            titles = f"{self.titles[0]}{where}", f"{self.titles[-1]}{where}"
            try:
                images = [grab() for grab in grabs[:: self._order]]
                frame = Frame(name, as_views(images[0], images[-1], titles))
            except (Nas3dError, OSError) as error:
                if self.kind == "image":
                    raise
                frame = Frame(name, None, str(error))
            if len(grabs) == 1 and frame.views:
                frame = Frame(name, self._halves(frame.views[0]))
            yield frame

    def _halves(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        height, width = image.shape[:2]
        if width % 2 or width < 1.8 * height:
            raise Nas3dError(
                f"{self.titles[0]} is {height}x{width}, which is not two views side by side: "
                "give a left and a right source"
            )
        return image[:, : width // 2], image[:, width // 2 :]


def _ahead(items: Generator[ItemT, None, None]) -> Generator[ItemT, None, None]:
    with closing(items), ThreadPoolExecutor(1) as worker:
        coming = worker.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = worker.submit(next, items, None)
            yield item


def _open(title: str, opened: ExitStack) -> _Source:
    path = Path(title)
    if camera := _CAMERA.fullmatch(title):
        capture = cv2.VideoCapture(int(camera[1]))
        opened.callback(capture.release)
        if not capture.isOpened():
            raise Nas3dError(f"{title} cannot be opened: it is not connected, or it is in use")
        if camera[2]:
            capture.set(cv2.CAP_PROP_FRAME_HEIGHT, int(camera[2]))
            capture.set(cv2.CAP_PROP_FRAME_WIDTH, int(camera[3]))
        capture.set(cv2.CAP_PROP_BUFFERSIZE, 1)
        return _Source("camera", None, None, _grabs(capture, title, None))
    if path.is_dir():
        images = (
            p for p in path.iterdir() if p.suffix.lower() in IMAGE_SUFFIXES and p.name[0] != "."
        )
        files = sorted(images, key=lambda file: naturally(file.name))
        names = [file.stem for file in files]
        if not files or len(set(names)) < len(names):
            raise Nas3dError(f"{path} holds {'two images of one name' if files else 'no images'}")
        return _Source("folder", names, len(files), (partial(decode, file) for file in files))
    path.stat()
    name = opened.enter_context(plain_name(path))
    if path.suffix.lower() in IMAGE_SUFFIXES or cv2.haveImageReader(name):
        return _Source("image", [path.stem], 1, iter([partial(decode, path)]))
    capture = cv2.VideoCapture(name, cv2.CAP_FFMPEG)
    opened.callback(capture.release)
    if not capture.isOpened():
        raise Nas3dError(
            f"{path} cannot be read: it is not an image or a video, or it is cut short"
        )
    count = max(1, int(capture.get(cv2.CAP_PROP_FRAME_COUNT)))
    return _Source("video", None, count, _grabs(capture, title, count))


def _grabs(
    capture: cv2.VideoCapture, title: str, count: int | None
) -> Iterator[Callable[[], np.ndarray]]:
    def retrieve() -> np.ndarray:
        decoded, pixels = capture.retrieve()
        if not decoded:
            raise Nas3dError(f"{title} has a damaged frame after {done} good ones")
        return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)

    done = 0
    while capture.grab():
        yield retrieve
        done += 1
    if count is None:
        raise Nas3dError(f"{title} stopped after {done} frames")
    if done < count - count // 50:  # some containers only estimate their count
        raise Nas3dError(f"{title} ends early, after {done} of its {count} frames")


def _require_partners(titles: list[str], lefts: list[str], rights: list[str]) -> None:
    """Names must agree but for words such as 'left', or one lost frame would shift all the rest."""
    for left, right in itertools.zip_longest(lefts, rights, fillvalue=""):
        if _SIDE.sub("", left.lower()) != _SIDE.sub("", right.lower()) or not (left and right):
            raise Nas3dError(
                f"{titles[0]} has '{left or 'nothing'}' where {titles[1]} has "
                f"'{right or 'nothing'}': the two views of a frame must share their name"
            )
