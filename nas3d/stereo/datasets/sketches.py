"""Perceptual hashes, which know a view again at another size, exposure or compression."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

from nas3d.artifacts.images import decode

_SIDE = 16  # so many frequencies each way, of which a hash keeps the signs
_MOST_DIFFERING_BITS = 40


def _bits(file: Path) -> np.ndarray:
    small = cv2.resize(decode(file).astype(np.float32), (64, 64), interpolation=cv2.INTER_AREA)
    return (cv2.dct(np.atleast_3d(small).mean(2))[:_SIDE, :_SIDE] > 0).ravel()


def sketches(files: Iterable[Path]) -> list[str]:
    with ThreadPoolExecutor(8) as readers:
        return sorted(np.packbits(bits).tobytes().hex() for bits in readers.map(_bits, files))


def likeness_test(known: Iterable[str]) -> Callable[[Path], bool]:
    """Whether an image file shows the same as one of the `known` sketches."""
    packed = np.frombuffer(bytes.fromhex("".join(known)), np.uint8)
    table = np.unpackbits(packed).reshape(-1, _SIDE**2).astype(bool)
    return lambda file: bool(((table != _bits(file)).sum(1) <= _MOST_DIFFERING_BITS).any())
