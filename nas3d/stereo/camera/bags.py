"""ROS 1 and ROS 2 bags, read without ROS."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nas3d.errors import Nas3dError, needing_extra

_SIDES = (
    r"(?<![a-z])(left|cam0|infra1|fisheye1)(?![a-z])",
    r"(?<![a-z])(right|cam1|infra2|fisheye2)(?![a-z])",
)
_IMAGES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")


def is_bag(path: Path) -> bool:
    return path.suffix.lower() in (".bag", ".mcap", ".db3") or (path / "metadata.yaml").is_file()


@contextmanager
def open_bag(path: Path) -> Iterator[Any]:
    with needing_extra("reading a bag"):
        from rosbags.highlevel import AnyReader
        from rosbags.typesys import Stores, get_typestore
    path.stat()
    try:
        reader = AnyReader([path], default_typestore=get_typestore(Stores.LATEST))
        reader.open()
    except Exception as error:  # each of its storages has its own
        raise Nas3dError(f"{path} cannot be read as a bag: {error}") from error
    try:
        yield reader
    finally:
        reader.close()


def image_topics(reader: Any, path: Path, named: Sequence[str]) -> list[str]:
    """The left and the right one: those `named`, or else the only two that say which they are."""
    topics = sorted(name for name, info in reader.topics.items() if info.msgtype in _IMAGES)
    views = [name for name in topics if not re.search("depth|disparity", name)]
    sides = [[name] for name in named] or [
        [t for t in views if re.search(side, t)] for side in _SIDES
    ]
    if [len(set(side) & set(topics)) for side in sides] != [1, 1] or max(map(len, sides)) > 1:
        raise Nas3dError(
            f"{path} has the image topics {', '.join(topics) or 'none'}: name the left and the "
            f"right one, as in {path}#/left/image_raw {path}#/right/image_raw"
        )
    return [side[0] for side in sides]


def messages(reader: Any, path: Path, topics: Sequence[str]) -> Iterator[tuple[int, Any]]:
    """In the order of recording, each with its topic's place in `topics`."""
    try:
        for link, _, data in reader.messages([c for c in reader.connections if c.topic in topics]):
            yield topics.index(link.topic), reader.deserialize(data, link.msgtype)
    except Exception as error:
        raise Nas3dError(f"{path} is damaged: {error}") from error


def camera_infos(path: Path) -> list[Any]:
    with open_bag(path) as reader:
        infos = [n for n, x in reader.topics.items() if x.msgtype == "sensor_msgs/msg/CameraInfo"]
        sides = [[name for name in infos if re.search(side, name)] for side in _SIDES]
        found = [
            next(messages(reader, path, side), None) if len(side) == 1 else None for side in sides
        ]
    if not (found[0] and found[1]):
        raise Nas3dError(
            f"{path} needs one left and one right CameraInfo, and has {infos or 'none'}"
        )
    return [found[0][1], found[1][1]]
