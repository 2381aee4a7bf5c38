"""Synthetic anomalies in whole slices."""

from __future__ import annotations

import numpy as np
from scipy.ndimage import zoom

from nas3d.ct.cam.occlusion import hidden

_HIDDEN_SHARE = 0.5
_BLOT_PIXELS = 4000  # of tissue for each blot, or slices with little would always have one
_RADII_PX = (4, 22)
_SHIFTS = (0.06, 0.3)  # of the window
_EDGE_PX = 3
_RAGGED_PX = 11
_AIR, _SATURATED = 0.1, 0.97
_LEAST_CHANGE = 0.04


def with_hidden_place(rng: np.random.Generator, picture: np.ndarray) -> np.ndarray:
    """At times, as when a map is checked. A network must not take that for an anomaly."""
    if rng.random() > _HIDDEN_SHARE:
        return picture
    centre = rng.uniform(0.2, 0.8, 2) * picture.shape
    reach = rng.uniform(0.05, 0.15) * np.array(picture.shape)
    return hidden(picture[None], np.r_[0, centre], np.r_[0, reach])[0]


def with_blots(rng: np.random.Generator, picture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (H, W) `picture` with ragged patches of its tissue made denser or thinner, and where."""
    tissue, changed = np.argwhere((picture > _AIR) & (picture < _SATURATED)), picture.copy()
    places = np.indices(picture.shape, np.float32).transpose(1, 2, 0)
    for _ in range(rng.poisson(len(tissue) / _BLOT_PIXELS)):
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
