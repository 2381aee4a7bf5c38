"""What CT spaces share. A CT space is built as `Space(classes, size)`, `size` being (D, H, W)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nas3d.space import Conv, Width


class Evidence(NamedTuple):
    """What a CT space's `forward(volume)` returns."""

    logits: Tensor
    """(B, classes)"""
    maps: Tensor
    """(B, classes, d, h, w): what the logits are pooled from."""


def averaged(volume: Tensor, counts: Sequence[int]) -> Tensor:
    """The means of `counts` equal boxes along each axis. Zeros on both sides make them fit."""
    sides = [int(side) for side in volume.shape[2:]]
    boxes = [-(-side // count) for side, count in zip(sides, counts, strict=True)]
    spare = [box * count - side for box, count, side in zip(boxes, counts, sides, strict=True)]
    if any(spare):
        volume = F.pad(volume, [end for n in spare[::-1] for end in (n // 2, n - n // 2)])
    return F.avg_pool3d(volume, boxes) if max(boxes) > 1 else volume


def with_healthy(evidence: Tensor, healthy: bool) -> Tensor:
    """If the first class is `healthy`, it gets no evidence, and is left when no other has any."""
    return F.pad(evidence, [0, 0] * (evidence.ndim - 2) + [1, 0]) if healthy else evidence


class MeanHead(nn.Module):
    """Average pooling and a linear layer, in the order that gives CAM (Zhou et al., 2016)."""

    def __init__(self, width: Width, classes: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.dropout = nn.Dropout3d(dropout)
        self.classify = Conv(width, classes, 1, bias=True, rank=3)

    def forward(self, features: Tensor) -> Evidence:
        maps = self.classify(self.dropout(features))
        return Evidence(self.pool(maps.flatten(2)), maps)

    def pool(self, maps: Tensor) -> Tensor:
        return maps.mean(2)


class PeakHead(MeanHead):
    """Pools by a soft maximum, so that one small finding is not averaged away."""

    def pool(self, maps: Tensor) -> Tensor:
        contrast = maps - maps.mean(1, keepdim=True)
        return (contrast * contrast.softmax(2)).sum(2)


class Mirrored(nn.Module):
    """The mean of `network` on a volume and on its mirror image through the centre.

    Nothing in training stops a map from lying beside its evidence. Mirrored, such shifts cancel.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, volume: Tensor) -> Evidence:
        logits, maps = self.network(torch.cat([volume, volume.flip(2, 3, 4)]))
        return Evidence(torch.add(*logits.chunk(2)) / 2, merge_mirrored(maps))


def merge_mirrored(maps: Tensor) -> Tensor:
    plain, mirrored = maps.chunk(2)
    return (plain + mirrored.flip(2, 3, 4)) / 2


class Skip(nn.Module):
    """x + body(x)"""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)
