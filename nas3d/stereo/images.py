"""Stereo views and disparity maps. In memory, NaN marks an unknown disparity."""

from __future__ import annotations

import math
import re
from pathlib import Path

import numpy as np

from nas3d.artifacts.files import write_atomically
from nas3d.artifacts.images import decode, write_image
from nas3d.errors import Nas3dError

KITTI_SCALE = 256
SINTEL = -1  # in place of a scale: the three colours are the digits of one number
_PFM_HEADER = re.compile(
    rb"P([fF])\s+(\d{1,9})\s+(\d{1,9})\s+([-+]?[\d.]+(?:[eE][-+]?\d+)?)[ \r]*\n"
)


def as_views(
    left: np.ndarray, right: np.ndarray, names: tuple[str, str] = ("left", "right")
) -> tuple[np.ndarray, np.ndarray]:
    """Both views as (H, W, 3) RGB from 0 to 255, on one scale: uint8 as it is, else float32.

    Cameras store 10, 12 or 14 bits in 16-bit files, so the brightest pixel of the pair sets the bit
    depth. Floats are read as 0 to 1 if none is larger. A pair that fills only a sliver of its
    range, as a thermal camera's does, is stretched.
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
        black, white = _levels(views)
        gain = np.float32(255 / (white - black))
        views = [((view.astype(np.float32) - black) * gain).clip(0, 255) for view in views]
    left, right = (view if view.shape[2] == 3 else view.repeat(3, axis=2) for view in views)
    return left, right


def _levels(views: list[np.ndarray]) -> tuple[float, float]:
    """The values that stand for black and for white."""
    peak = max(float(view.max()) for view in views)
    if views[0].dtype.kind == "f" and peak <= 1:
        white = 1.0
    else:
        white = next((2**bits - 1 for bits in (8, 10, 12, 14) if peak < 2**bits), max(peak, 65535))
    low, high = np.percentile([view[::4, ::4] for view in views], (0.1, 99.9)).tolist()
    return (low, high) if 0 < high - low < white / 5 else (0.0, max(white, peak))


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


def pfm_bytes(values: np.ndarray) -> bytes:
    """NaN is stored as infinity, as Middlebury does."""
    header = "Pf\n{1} {0}\n-1\n".format(*values.shape).encode()
    return header + np.where(np.isnan(values), np.inf, values)[::-1].astype("<f4").tobytes()


def write_disparity(path: Path, disparity: np.ndarray) -> None:
    """As PFM, or as KITTI's 16-bit PNG."""
    if path.suffix.lower() == ".pfm":
        write_atomically(path, pfm_bytes(disparity))
        return
    known = np.isfinite(disparity)
    stored = np.where(known, np.rint(disparity * KITTI_SCALE).clip(1), 0)
    if stored.max() > 65535:
        raise Nas3dError(
            f"{path}: a 16-bit PNG holds at most {65535 / KITTI_SCALE:.3f} px, and this map "
            f"reaches {disparity[known].max():.1f}: write PFM instead"
        )
    write_image(path, stored.astype(np.uint16))
