"""A linear head on the features that a frozen, pretrained 2D encoder finds in a scan's slices."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse
from torch.nn import functional as F

from nas3d.search_spaces.ct_ops import Evidence, averaged
from nas3d.search_spaces.pretrained_features import create_encoder
from nas3d.space import Choice, Derived

ENCODER = "resnet18.a1_in1k"
Block = tuple[int, str]  # a stage of the encoder, and how its cells are pooled
Weighted = Mapping[Block, tuple[Tensor, Tensor]]
_CHANNELS = {2: 128, 3: 256, 4: 512}
_POOLINGS = {"mean": ("mean",), "peak": ("peak",), "all": ("mean", "slice_peak", "peak")}
_STRIDE = 32
_MOST_SLICES, _MOST_PX = 40, 256
_CUBE_PX = 128  # a smaller volume is enlarged to this, and seen along all three axes
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def slice_encoder(weights: str | None) -> nn.Module:
    """With the safetensors file `weights`, or else with random ones that only serve for timing."""
    encoder = create_encoder(ENCODER, weights, out_indices=tuple(_CHANNELS))
    return fuse(encoder.eval(), inplace=True).requires_grad_(False)


untrained_encoder = functools.cache(lambda: slice_encoder(None))


def is_cube(size: Sequence[int]) -> bool:
    return max(size[1:]) < _CUBE_PX


def slice_counts(size: Sequence[int]) -> list[int]:
    """How many slabs are seen along each axis, from the first."""
    if is_cube(size):
        return [_CUBE_PX // _STRIDE] * 3
    thickness = -(-size[0] // _MOST_SLICES)
    return [-(-size[0] // thickness)]


def pictures_of(volume: Tensor, size: Sequence[int]) -> list[Tensor]:
    """For each axis, the (slabs, 1, H, W) that the encoder sees of a (1, 1, D, H, W) `volume`."""
    pixels, pictures = [_CUBE_PX] * 2, []
    if not is_cube(size):
        zoom = min(1, _MOST_PX / max(size[1:]))
        pixels = [_STRIDE * max(1, round(side * zoom / _STRIDE)) for side in size[1:]]
    for axis, count in enumerate(slice_counts(size)):
        turned = volume.movedim(2 + axis, 2)
        slabs = averaged(turned, [count, *map(int, turned.shape[3:])])[0].transpose(0, 1)
        pictures.append(F.interpolate(slabs, pixels, mode="bilinear"))
    return pictures


def encode_pictures(encoder: nn.Module, pictures: Tensor) -> list[Tensor]:
    """Each stage's (slabs, C, h, w) features."""
    mean, std = (pictures.new_tensor(values).view(3, 1, 1) for values in (_MEAN, _STD))
    found = encoder(((pictures - mean) / std).to(next(encoder.parameters()).dtype))
    return [stage.float() for stage in found]


def encode(encoder: nn.Module, volume: Tensor, size: Sequence[int]) -> list[list[Tensor]]:
    """For each axis, each stage's features."""
    return [encode_pictures(encoder, pictures) for pictures in pictures_of(volume, size)]


def blocks_of(stages: int = 2, pooling: str = "all") -> list[Block]:
    return list(itertools.product(list(_CHANNELS)[-stages:], _POOLINGS[pooling]))


def weighted(features: list[list[Tensor]], block: Block) -> tuple[Tensor, Tensor]:
    """Features times their cells' weights, and those weights: each (C, d, h, w).

    Summed over the cells, the first is the pooled features, and the second is 1.
    """
    stage, pooling = block
    products, weights = list[Tensor](), list[Tensor]()
    for axis, stages in enumerate(features):
        values = stages[list(_CHANNELS).index(stage)]
        over = (2, 3) if pooling == "slice_peak" else (0, 2, 3)
        if pooling == "mean":
            shares = torch.ones_like(values[:, :1])
        else:
            squares = (values / (values.amax(over, keepdim=True) + 1e-3)).square()
            shares = squares * squares + 1e-4
        shares = shares / shares.sum(over, keepdim=True) / (1 if 0 in over else len(values))
        side = int(values.shape[2]) // int(stages[-1].shape[2])
        for parts, part in ((products, values * shares), (weights, shares.expand_as(values))):
            coarse = part if side == 1 else F.avg_pool2d(part, side) * side**2
            parts.append(coarse.transpose(0, 1).movedim(1, 1 + axis))
    return torch.cat(products), torch.cat(weights)


class SliceHead(nn.Module):
    """Its map adds up to its logits: a cell's share of each feature's excess over its `centre`."""

    def __init__(self, classes: int, size: Sequence[int]) -> None:
        super().__init__()
        stages, pooling = Choice("slices.stages", (1, 2)), Choice("slices.pooling", _POOLINGS)
        self.blocks: Any = Derived(blocks_of, stages, pooling)
        axes = len(slice_counts(size))
        widths = {_name(block): axes * _CHANNELS[block[0]] for block in blocks_of()}
        self.weights = nn.ParameterDict({k: torch.zeros(classes, n) for k, n in widths.items()})
        self.centres = nn.ParameterDict({k: torch.zeros(n) for k, n in widths.items()})

    @torch.no_grad()
    def assign(self, weight: Tensor, centre: Tensor) -> None:
        """From a linear model on the pooled features of all its `blocks`, in their order."""
        start = 0
        for name in map(_name, self.blocks):
            stop = start + len(self.centres[name])
            self.weights[name].copy_(weight[:, start:stop])
            self.centres[name].copy_(centre[start:stop])
            start = stop

    def of_pooled(self, pooled: Mapping[Block, Tensor]) -> Tensor:
        """Logits, from each block's (scans, C) pooled features."""
        excess = {_name(block): pooled[block] - self.centres[_name(block)] for block in self.blocks}
        return torch.stack([x @ self.weights[name].T for name, x in excess.items()]).sum(0)

    def forward(self, parts: Weighted) -> Evidence:
        maps: Any = 0
        for block in self.blocks:
            weight, centre = self.weights[_name(block)], self.centres[_name(block)]
            products, shares = parts[block]
            maps = maps + weight @ products.flatten(1) - (weight * centre) @ shares.flatten(1)
        cells = [int(side) for side in products.shape[1:]]
        return Evidence(maps.sum(1)[None], maps.reshape(1, -1, *cells))


def _name(block: Block) -> str:
    return "stage{}_{}".format(*block)
