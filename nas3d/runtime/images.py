"""Stereo views and disparity maps on disk. In memory, NaN marks an unknown disparity."""

from __future__ import annotations

import math
import re
from pathlib import Path

import cv2
import imagesize
import numpy as np

from nas3d.artifacts.files import write_atomically
from nas3d.errors import Nas3dError

MAX_PIXELS = 1 << 26
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".ppm", ".pgm", ".bmp", ".tif", ".tiff", ".webp"}
KITTI_SCALE = 256
SINTEL = -1  # in place of a scale: the three colours are the digits of one number
_PFM_HEADER = re.compile(
    rb"P([fF])\s+(\d{1,9})\s+(\d{1,9})\s+([-+]?[\d.]+(?:[eE][-+]?\d+)?)[ \r]*\n"
)

cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)  # failures raise our own error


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


def as_views(
    left: np.ndarray, right: np.ndarray, names: tuple[str, str] = ("left", "right")
) -> tuple[np.ndarray, np.ndarray]:
    """Both views as (H, W, 3) RGB from 0 to 255, on one scale: uint8 as it is, else float32.

    Cameras store 10, 12 or 14 bits in 16-bit files, so the brightest pixel of the pair sets the bit
    depth. Floats are read as 0 to 1 if none is larger.
    """
    views = [np.asarray(left), np.asarray(right)]
    for view, name in zip(views, names, strict=True):
        if view.size == 0 or view.ndim < 2 or view.shape[2:] not in ((), (1,), (3,), (4,)):
            raise Nas3dError(f"{name} has shape {view.shape}; expected HxW or HxWx3")
        if view.dtype.kind == "f" and not np.isfinite(view).all():
            raise Nas3dError(f"{name} holds NaN or infinite pixels")
    if views[0].shape[:2] != views[1].shape[:2]:
        first, second = ("{}x{}".format(*view.shape) for view in views)
        raise Nas3dError(f"the views differ in size: {names[0]} is {first}, {names[1]} is {second}")
    if views[0].dtype != views[1].dtype:
        raise Nas3dError(
            f"the views differ in depth: {names[0]} is {views[0].dtype}, "
            f"{names[1]} is {views[1].dtype}"
        )
    views = [view[..., :3] if view.ndim == 3 else view[..., None] for view in views]
    if views[0].dtype != np.uint8:
        peak = max(float(view.max()) for view in views)
        if views[0].dtype.kind == "f" and peak <= 1:
            white = 1
        else:
            white = next((2**bits - 1 for bits in (8, 10, 12, 14) if peak < 2**bits), 65535)
        views = [view.astype(np.float32) * np.float32(255 / max(white, peak)) for view in views]
    left, right = (view if view.shape[2] == 3 else view.repeat(3, axis=2) for view in views)
    return left, right


def read_views(left: Path, right: Path) -> tuple[np.ndarray, np.ndarray]:
    return as_views(decode(left), decode(right), (str(left), str(right)))


def read_disparity(path: Path, scale: float | None = None) -> np.ndarray:
    """Pixels, from PFM, NPY or an image holding `scale` times them (16-bit: 256, as KITTI)."""
    suffix = path.suffix.lower()
    if suffix == ".pfm":
        values = _read_pfm(path)
    elif suffix == ".npy":
        try:
            values = np.load(path, allow_pickle=False).squeeze()
        except (ValueError, EOFError) as error:
            raise Nas3dError(f"{path} is not a plain numeric array: {error}") from error
    elif scale == SINTEL:
        values = decode(path)
        values = values @ (4, 1 / 64, 1 / 16384) if values.ndim == 3 else values[..., None]
    else:
        values = decode(path)
        if values.ndim == 3 and (values == values[..., :1]).all():
            values = values[..., 0]
        values = values / (scale or (KITTI_SCALE if values.dtype == np.uint16 else 1))
    if values.ndim != 2 or values.dtype.kind not in "fiu":
        raise Nas3dError(f"{path} is not a disparity map: it must hold one number per pixel")
    return np.where(np.isfinite(values) & (values > 0), values, np.nan).astype(np.float32)


def _read_pfm(path: Path) -> np.ndarray:
    """Only the sign of the scale counts: MiddEval3 stores one that must not be applied."""
    content = path.read_bytes()
    if not (header := _PFM_HEADER.match(content[:256])):
        raise Nas3dError(f"{path} is not a PFM file: its header is wrong")
    shape = (int(header[3]), int(header[2]), 3 if header[1] == b"F" else 1)
    if not 0 < 4 * math.prod(shape) <= len(content) - header.end():
        raise Nas3dError(f"{path} is cut short: its header says {shape[0]}x{shape[1]}")
    order = "<f4" if header[4].startswith(b"-") else ">f4"
    return np.frombuffer(content, order, math.prod(shape), header.end()).reshape(shape)[::-1, :, 0]


def write_disparity(path: Path, disparity: np.ndarray) -> None:
    """As PFM, or as KITTI's 16-bit PNG."""
    if path.suffix.lower() == ".pfm":
        header = "Pf\n{1} {0}\n-1\n".format(*disparity.shape).encode()
        rows = np.where(np.isnan(disparity), np.inf, disparity)[::-1]
        write_atomically(path, header + rows.astype("<f4").tobytes())
        return
    known = np.isfinite(disparity)
    stored = np.where(known, np.rint(disparity * KITTI_SCALE).clip(1), 0)
    if stored.max() > 65535:
        raise Nas3dError(
            f"{path}: a 16-bit PNG holds at most {65535 / KITTI_SCALE:.3f} px, and this map "
            f"reaches {disparity[known].max():.1f}: write PFM instead"
        )
    write_image(path, stored.astype(np.uint16))


def write_image(path: Path, pixels: np.ndarray) -> None:
    stored = pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    write_atomically(path, cv2.imencode(path.suffix, stored)[1].tobytes())
