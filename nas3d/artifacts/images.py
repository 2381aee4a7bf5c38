"""Image files."""

from __future__ import annotations

import math
from pathlib import Path

import cv2
import imagesize
import numpy as np

from nas3d.artifacts.files import write_atomically
from nas3d.errors import Nas3dError

MAX_PIXELS = 1 << 26
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".ppm", ".pgm", ".bmp", ".tif", ".tiff", ".webp"}

# Failures raise our own error. Before OpenCV 4.13, the function stands in cv2 itself.
getattr(cv2.utils, "logging", cv2).setLogLevel(0)


def decode(path: Path) -> np.ndarray:
    """An image file's pixels as stored: (H, W), or (H, W, 3) in RGB order."""
    too_large = f"{path} is larger than an image may be ({MAX_PIXELS:,} pixels)"
    if path.stat().st_size > 16 * MAX_PIXELS or math.prod(imagesize.get(path)) > MAX_PIXELS:
        raise Nas3dError(too_large)
    content = np.frombuffer(path.read_bytes(), np.uint8)
    try:
        pixels = cv2.imdecode(content, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)
    except cv2.error:
        pixels = None
    if pixels is None:
        raise Nas3dError(f"{path} cannot be read: it is not an image, or it is cut short")
    if math.prod(pixels.shape[:2]) > MAX_PIXELS:  # its header was one that imagesize cannot read
        raise Nas3dError(too_large)
    return pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)


def image_bytes(pixels: np.ndarray, suffix: str = ".png") -> bytes:
    stored = pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    return cv2.imencode(suffix, stored)[1].tobytes()


def write_image(path: Path, pixels: np.ndarray) -> None:
    write_atomically(path, image_bytes(pixels, path.suffix))
