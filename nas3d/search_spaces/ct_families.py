"""The default CT space: families of networks, each with its voxel size and window.

All take the same input, a scan on fine voxels in a wide window, and make their own view of it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from nas3d.search_spaces.compact_ct import CompactCt
from nas3d.search_spaces.ct_ops import Evidence, Mirrored, averaged
from nas3d.search_spaces.focal_ct import FocalHead, cells_of
from nas3d.search_spaces.local_ct import LocalCt
from nas3d.search_spaces.slice_ct import SliceHead, encode, untrained_encoder, weighted
from nas3d.space import Choice, Derived, OneOf

WINDOWS_HU = {"lung": (-1000, 400), "tissue": (-160, 240), "brain": (0, 80)}
ON_SLICES = ("slices", "focal")  # the families that read the frozen encoder's features
_LOCAL_VOXELS = {"coarse": 100_000, "medium": 480_000, "fine": 2**21}
_THICK = 1.8  # a slice's step, in pixels


def pooling(size: Sequence[int], spacing: Sequence[float], voxels: float) -> list[int]:
    """How many voxels to join along each axis, to leave at most `voxels` that are near to cubes."""
    factors = [1, 1, 1]
    while math.prod(pooled_size(size, factors)) > voxels:
        edges = [
            (factor + 0.5) * step if side > 4 * factor else math.inf
            for side, factor, step in zip(size, factors, spacing, strict=True)
        ]
        if math.isinf(min(edges)):
            break
        factors = [n + (edge <= 1.15 * min(edges)) for n, edge in zip(factors, edges, strict=True)]
    return factors


def pooled_size(size: Sequence[int], factors: Sequence[int]) -> list[int]:
    return [-(-int(side) // factor) for side, factor in zip(size, factors, strict=True)]


class Shared:
    """What several networks need of one scan is computed once."""

    def __init__(self, encoder: nn.Module | None = None) -> None:
        self.encoder, self._made = encoder, dict[Hashable, Any]()

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]


class CtFamilies(nn.Module):
    """The input has voxels of `spacing`, and its 0 to 1 stand for `window_hu` if it is in HU.

    The whole-volume family sees about `voxels`, and is averaged with its mirror image if
    `mirrored`. `weights` is a file with those of the slice encoder. `focal` adds that family.
    """

    def __init__(
        self,
        classes: int,
        size: Sequence[int],
        spacing: Sequence[float] = (1, 1, 1),
        window_hu: Sequence[float] | None = None,
        voxels: float = 32_000,
        healthy: bool = True,
        mirrored: bool = True,
        weights: str = "",
        focal: bool = False,
    ) -> None:
        super().__init__()
        windows = {"wide": (0.0, 1.0)}
        if window_hu:
            low, span = window_hu[0], window_hu[1] - window_hu[0]
            windows |= {k: ((a - low) / span, (b - low) / span) for k, (a, b) in WINDOWS_HU.items()}
        whole = pooling(size, spacing, voxels)
        local = {name: pooling(size, spacing, most) for name, most in _LOCAL_VOXELS.items()}
        thick = {k: f[0] * spacing[0] >= _THICK * f[2] * spacing[2] for k, f in local.items()}
        voxel = Choice("local.voxel", local)
        self.size, self.mirrored = tuple(size), mirrored
        bodies: dict[str, Any] = {
            "whole": CompactCt(classes, pooled_size(size, whole)),
            "local": LocalCt(classes, Derived(thick.get, voxel), healthy),
            "slices": SliceHead(classes, size),
        }
        if focal:
            bodies["focal"] = FocalHead(classes, healthy)
        # Each body holds its own, so that only the chosen one's voxel size is a choice in effect.
        pooled = {"whole": whole, "local": Derived(local.get, voxel)}
        for name, body in bodies.items():
            body.factors = pooled.get(name, [1, 1, 1])
        self.body: Any = OneOf("family", bodies)
        self.family: Any = self.body.choice
        self.window: Any = Derived(windows.get, Choice("window", windows))

    @property
    def view_key(self) -> tuple[Any, ...]:
        return *self.window, *self.body.factors

    def view(self, volume: Tensor) -> Tensor:
        """In this network's window, and on its voxels."""
        low, high = self.window
        if (low, high) != (0, 1):
            volume = ((volume - low) * (1 / (high - low))).clamp(0, 1)
        return averaged(volume, pooled_size(volume.shape[2:], self.body.factors))

    def read(self, view: Tensor) -> Evidence:
        """Of a family that is not `ON_SLICES`."""
        mirrors = self.mirrored and self.family == "whole"
        return (Mirrored(self.body) if mirrors else self.body)(view)

    def forward(self, volume: Tensor, shared: Shared | None = None) -> Evidence:
        """The families `ON_SLICES` take one scan at a time."""
        shared, key = shared or Shared(), self.view_key
        view = shared.once(key, partial(self.view, volume))
        if self.family not in ON_SLICES:
            return self.read(view)
        encoder = shared.encoder or untrained_encoder()
        features = shared.once((key, "features"), partial(encode, encoder, view, self.size))
        if self.family == "focal":
            return self.body(shared.once((key, "cells"), partial(cells_of, features[0])))
        return self.body(
            {b: shared.once((key, b), partial(weighted, features, b)) for b in self.body.blocks}
        )
