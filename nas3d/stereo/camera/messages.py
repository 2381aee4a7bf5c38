"""ROS images as arrays, and the pairing of two cameras' frames by time."""

from __future__ import annotations

from collections import deque
from typing import Any, Generic, TypeVar

import cv2
import numpy as np

from nas3d.errors import Nas3dError

ItemT = TypeVar("ItemT")
SAME_MOMENT_NS = 5_000_000
_WAITING = 30
_TO_RGB = {
    "bgr": cv2.COLOR_BGR2RGB, "8uc3": cv2.COLOR_BGR2RGB, "bgra": cv2.COLOR_BGRA2RGB,
    "rgba": cv2.COLOR_RGBA2RGB, "yuv422": cv2.COLOR_YUV2RGB_UYVY, "uyvy": cv2.COLOR_YUV2RGB_UYVY,
    "yuv422_yuy2": cv2.COLOR_YUV2RGB_YUY2, "yuyv": cv2.COLOR_YUV2RGB_YUY2,
    # OpenCV names a mosaic by its second row.
    "bayer_rggb": cv2.COLOR_BayerBG2RGB, "bayer_bggr": cv2.COLOR_BayerRG2RGB,
    "bayer_gbrg": cv2.COLOR_BayerGR2RGB, "bayer_grbg": cv2.COLOR_BayerGB2RGB,
    "rgb": None, "mono": None, "8uc1": None, "16uc1": None,
}  # fmt: skip
_CHANNELS = {"bgr": 3, "rgb": 3, "8uc3": 3, "bgra": 4, "rgba": 4}


def stamp_ns(message: Any) -> int:
    return message.header.stamp.sec * 10**9 + message.header.stamp.nanosec


def image_pixels(message: Any) -> np.ndarray:
    """RGB or grey, of an Image or a CompressedImage."""
    data = np.frombuffer(message.data, np.uint8)
    if not hasattr(message, "encoding"):
        pixels = (
            cv2.imdecode(data, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR) if data.size else None
        )
        if pixels is None:
            raise Nas3dError("a compressed image is damaged")
        return pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
    encoding = message.encoding.lower()
    if (kind := encoding.removesuffix("8").removesuffix("16")) not in _TO_RGB:
        raise Nas3dError(f"the image encoding '{message.encoding}' is not one that nas3d reads")
    depth = np.dtype(f"{'>' if message.is_bigendian else '<'}u2" if "16" in encoding else "u1")
    channels = 2 if "yu" in kind or kind == "uyvy" else _CHANNELS.get(kind, 1)
    length = message.width * channels * depth.itemsize
    if not 0 < length <= message.step or not 0 < message.height * message.step <= data.size:
        raise Nas3dError(f"an image of {message.height}x{message.width} has {data.size} bytes")
    rows = data[: message.height * message.step].reshape(message.height, -1)[:, :length]
    pixels = rows.view(depth).astype(depth.newbyteorder("="), copy=False)
    pixels = pixels.reshape(message.height, message.width, channels)
    return pixels if (code := _TO_RGB[kind]) is None else cv2.cvtColor(pixels, code)


class Pairing(Generic[ItemT]):
    """Takes each camera's frames in order. One without a partner is counted and dropped."""

    def __init__(self) -> None:
        self.unpaired = 0
        self._waiting: list[deque[tuple[int, ItemT]]] = [deque(), deque()]

    def add(self, side: int, time_ns: int, item: ItemT) -> tuple[ItemT, ItemT] | None:
        """The left and the right item, if this one completes them."""
        own, other = self._waiting[side], self._waiting[1 - side]
        for place, (moment, partner) in enumerate(other):
            if abs(moment - time_ns) <= SAME_MOMENT_NS:
                self.unpaired += place + len(own)
                self._waiting[side], self._waiting[1 - side] = (
                    deque(),
                    deque(list(other)[place + 1 :]),
                )
                return (partner, item) if side else (item, partner)
        own.append((time_ns, item))
        if len(own) > _WAITING:
            own.popleft()
            self.unpaired += 1
        return None
