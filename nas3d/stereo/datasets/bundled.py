"""Real images inside scikit-image's package, read directly: its loaders may try to download."""

from __future__ import annotations

from importlib.resources import files
from pathlib import Path

import numpy as np

from nas3d.artifacts.images import decode
from nas3d.stereo.datasets.pairs import Pair
from nas3d.stereo.images import as_views, read_views

# Never Motorcycle, which is a test pair.
_PHOTOGRAPHS = (
    "astronaut.png", "brick.png", "camera.png", "chelsea.png", "clock_motion.png", "coffee.png",
    "coins.png", "grass.png", "gravel.png", "hubble_deep_field.jpg", "ihc.png", "moon.png",
    "retina.jpg", "rocket.jpg", "text.png",
)  # fmt: skip


def _file(name: str) -> Path:
    return Path(str(files("skimage") / "data" / name))


def photographs() -> list[np.ndarray]:
    """(H, W, 3) uint8 images."""
    return [as_views(pixels, pixels)[0] for pixels in map(decode, map(_file, _PHOTOGRAPHS))]


def motorcycle() -> Pair:
    """Middlebury 2014's Motorcycle at quarter size (Scharstein et al., GCPR 2014)."""
    with np.load(_file("motorcycle_disp.npz")) as archive:
        truth = archive["arr_0"]
    views = read_views(_file("motorcycle_left.png"), _file("motorcycle_right.png"))
    return Pair(*views, np.where(np.isfinite(truth), truth, np.nan))
