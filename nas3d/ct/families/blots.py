"""Synthetic anomalies in whole slices."""

from __future__ import annotations

import numpy as np
from scipy.ndimage import zoom

_BLOT_PIXELS = 128**2  # of a slice, for each blot
_RADII_PX = (4, 22)
_SHIFTS = (0.06, 0.3)  # of the window
_EDGE_PX = 3
_RAGGED_PX = 11
_AIR, _SATURATED = 0.1, 0.97
_LEAST_CHANGE = 0.04


def with_blots(rng: np.random.Generator, picture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (H, W) `picture` with ragged patches of its tissue made denser or thinner, and where."""
    tissue, changed = np.argwhere((picture > _AIR) & (picture < _SATURATED)), picture.copy()
    places = np.indices(picture.shape, np.float32).transpose(1, 2, 0)
    for _ in range(max(1, picture.size // _BLOT_PIXELS) if len(tissue) else 0):
        radii = np.exp(rng.uniform(*np.log(_RADII_PX)) + rng.normal(0, 0.4, 2))
        sine, cosine = np.sin(angle := rng.uniform(0, np.pi)), np.cos(angle)
        axes = np.array([[cosine, -sine], [sine, cosine]]) / radii
        distance = np.linalg.norm((places - rng.choice(tissue)) @ axes, axis=2)
        noise = rng.normal(0, 0.2, np.floor_divide(picture.shape, _RAGGED_PX))
        distance += zoom(noise, np.divide(picture.shape, noise.shape), order=1)
        cover = ((1 - distance) * radii.mean() / _EDGE_PX + 0.5).clip(0, 1)
        shift = rng.uniform(*_SHIFTS) * rng.choice((1, 1, 1, -1))
        changed += cover * shift * (picture > _AIR)
    changed = changed.clip(0, 1)
    return changed, np.abs(changed - picture) > _LEAST_CHANGE
