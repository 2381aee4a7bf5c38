"""Recordings whose two cameras are paired by time: bags, and folders in EuRoC's layout."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nas3d.artifacts.images import IMAGE_SUFFIXES, decode
from nas3d.errors import Nas3dError
from nas3d.stereo.camera import bags
from nas3d.stereo.camera.messages import Pairing, image_pixels, stamp_ns

Grab = Callable[[], np.ndarray]
log = logging.getLogger("nas3d")


class Recording(NamedTuple):
    length: int
    """At most so many frames."""
    frames: Iterator[tuple[str, Sequence[Grab]]]
    numbered: bool
    """Whether its cameras are known by their numbers, and not as left and right."""


def open_recording(titles: Sequence[str], opened: ExitStack) -> Recording | None:
    """None if the sources are of another kind. A bag's topics may be named, as BAG#TOPIC."""
    names, _, topics = zip(*(title.partition("#/") for title in titles), strict=True)
    if len(set(names)) > 1:
        return None
    path = Path(names[0])
    if bags.is_bag(path):
        reader = opened.enter_context(bags.open_bag(path))
        chosen = bags.image_topics(reader, path, [f"/{topic}" for topic in topics if topic])
        found = bags.messages(reader, path, chosen)
        timed = ((side, stamp_ns(each), partial(image_pixels, each)) for side, each in found)
        length = min(reader.topics[topic].msgcount for topic in chosen)
        return Recording(length, _paired(timed, path), "cam0" in chosen[0] and not any(topics))
    root = path / "mav0" if (path / "mav0").is_dir() else path
    if len(titles) > 1 or not all((root / f"cam{side}/data").is_dir() for side in (0, 1)):
        return None
    files = sorted(
        (int(file.stem), side, file)
        for side in (0, 1)
        for file in (root / f"cam{side}/data").iterdir()
        if file.stem.isdigit() and file.suffix.lower() in IMAGE_SUFFIXES
    )
    timed = ((side, time, partial(decode, file)) for time, side, file in files)
    return Recording(len(files) // 2, _paired(timed, path), True)


def _paired(
    timed: Iterable[tuple[int, int, Grab]], path: Path
) -> Iterator[tuple[str, Sequence[Grab]]]:
    pairing, names = Pairing[tuple[int, Grab]](), Counter[int]()
    for side, time, grab in timed:
        if pair := pairing.add(side, time, (time, grab)):
            (stamp, left), (_, right) = pair
            names[stamp] += 1  # a recorder without a clock gives every frame one stamp
            yield f"{stamp}{f'-{names[stamp]}' * (names[stamp] > 1)}", (left, right)
    if not names:
        raise Nas3dError(f"{path} has no left and right frames within 5 ms of each other")
    if pairing.unpaired:
        log.warning("%s: %d frames have no partner, and are left out", path, pairing.unpaired)
