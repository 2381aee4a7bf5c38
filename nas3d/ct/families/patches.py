"""Patches of scans, and synthetic anomalies by foreign patch interpolation (Tan et al., 2020)."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional as F

_SOLID = 0.03  # of the window: the air around a patient lies below
_OUTSIDE_SHARE = 0.1
_LEAST_CHANGE = 0.04


class Patches:
    """Every patch of a volume that reaches so many voxels from its centre."""

    def __init__(self, volume: np.ndarray, reach: Sequence[int]) -> None:
        padded = np.pad(volume, [(r, r) for r in reach])
        self.volume, self._all = volume, sliding_window_view(padded, [2 * r + 1 for r in reach])

    def at(self, centres: np.ndarray) -> np.ndarray:
        """(N, d, h, w), for (N, 3) `centres`."""
        return self._all[tuple(centres.clip(0, np.subtract(self.volume.shape, 1)).T)]

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Mostly from inside the body."""
        centres = rng.integers(self.volume.shape, size=(12 * count, 3))
        wanted = (self.volume[tuple(centres.T)] > _SOLID) | (
            rng.random(len(centres)) < _OUTSIDE_SHARE
        )
        return self.at(centres[np.argsort(~wanted, kind="stable")[:count]])


def with_anomalies(
    rng: np.random.Generator, patches: np.ndarray, jitter: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The patches, half of them with a blob near their centre, and which those are.

    A blob is tissue from another patch, or the patch's own made denser or thinner.
    """
    count, sides = len(patches) // 2, np.array(patches.shape[1:])
    hosts, column = patches[:count], (count, 1, 1, 1)
    size = rng.uniform(1, 5, (count, 1)) * np.exp(rng.normal(0, 0.25, (count, 3)))
    radii = np.maximum(size * sides / sides.max(), 0.7)
    centres = (sides - 1) / 2 + rng.uniform(-1, 1, (count, 3)) * jitter
    z, y, x = (
        np.square((np.arange(side) - centres[:, [axis]]) / radii[:, [axis]]).astype(np.float32)
        for axis, side in enumerate(sides)
    )
    distance = np.sqrt(z[:, :, None, None] + y[:, None, :, None] + x[:, None, None])
    cover = ((1 - distance) * radii.mean(1).reshape(column).astype(np.float32) + 0.5).clip(0, 1)
    foreign = rng.uniform(0.3, 1, column) * (patches[rng.permutation(len(patches))[:count]] - hosts)
    shift = rng.uniform(0.1, 0.5, column) * rng.choice((1, 1, -1), column) * (hosts > _SOLID)
    change = np.where(rng.random(column) < 0.6, foreign, shift).astype(np.float32)
    changed = (hosts + cover * change).clip(0, 1)
    visible = np.abs(changed - hosts).sum((1, 2, 3)) > _LEAST_CHANGE * cover.sum((1, 2, 3))
    labels = np.r_[visible, np.zeros(len(patches) - count, bool)]
    return np.concatenate(
        [np.where(visible.reshape(column), changed, hosts), patches[count:]]
    ), labels


def turned(
    rng: np.random.Generator, bags: Tensor, reach: Sequence[int], jitter: np.ndarray, freely: bool
) -> Tensor:
    """Patches of that `reach` from the (bags, patches, d, h, w) larger ones, each bag moved anew.

    Half are also zoomed, and if `freely`, turned and mirrored. Flat ones stay in their plane.
    """
    count, flat = len(bags), reach[0] < reach[1]
    axes = np.array([not flat, 1, 1])
    angles = rng.uniform(-np.pi, np.pi, (count, 3)) * (1, not flat, not flat) * freely
    zoom = np.exp(rng.normal(0, 0.12, (count, 1, 3)) * axes)
    shift = rng.uniform(-0.75, 0.75, (count, 3, 1)) * jitter[:, None]
    # The others keep their voxels as they are, as interpolation smooths the noise.
    plain = np.arange(count) % 2 == 0
    angles[plain] = np.round(angles[plain] / (np.pi / 2)) * np.pi / 2
    zoom[plain], shift[plain] = 1, shift[plain].round()
    mirror = rng.choice((-1, 1), (count, 1, 3)) if freely else 1
    matrix = Rotation.from_euler("xyz", angles).as_matrix() * zoom * mirror * np.array(reach)
    moves = np.concatenate([matrix, shift], 2) / (reach + jitter)[:, None]
    theta = torch.from_numpy(moves[:, ::-1][:, :, [2, 1, 0, 3]].astype(np.float32))
    grid = F.affine_grid(theta, [count, 1, *(2 * r + 1 for r in reach)], align_corners=True)
    gain = torch.from_numpy(np.exp(rng.normal(0, 0.04, (count, 1, 1, 1, 1))).astype(np.float32))
    return F.grid_sample(bags, grid, padding_mode="border", align_corners=True) * gain
