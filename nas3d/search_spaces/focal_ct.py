"""A multiple-instance head on the cells of a frozen 2D encoder's features."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nas3d.search_spaces.ct_ops import Evidence, with_healthy

CELL_PX = 16
CHANNELS = 128 + 256
HEADS = 5
STRONGEST = 32  # cells, which alone make a scan's logits
_HIDDEN = 64


def cells_of(stages: list[Tensor]) -> Tensor:
    """(slices, h, w, CHANNELS), from the encoder's stages at 1/8 and 1/16 size."""
    return torch.cat([F.avg_pool2d(stages[0], 2), stages[1]], 1).permute(0, 2, 3, 1)


class FocalHead(nn.Module):
    """The mean of `HEADS` small networks that each score every cell, so its map is its evidence.

    If the first class is `healthy`, no cell speaks for it.
    """

    centre: Tensor
    gain: Tensor

    def __init__(self, classes: int, healthy: bool) -> None:
        super().__init__()
        self.healthy = healthy
        self.register_buffer("centre", torch.zeros(CHANNELS))
        self.register_buffer("gain", torch.ones(CHANNELS))
        self.hidden = nn.Linear(CHANNELS, HEADS * _HIDDEN)
        self.weight = nn.Parameter(torch.zeros(HEADS, classes - healthy, _HIDDEN))
        self.bias = nn.Parameter(torch.zeros(HEADS, classes - healthy, 1))

    def standardised(self, cells: Tensor) -> Tensor:
        return (cells - self.centre) * self.gain

    def scores(self, standard: Tensor) -> Tensor:
        """(HEADS, C, cells), from (cells, CHANNELS)."""
        hidden = self.hidden(standard).relu().reshape(-1, HEADS, _HIDDEN)
        return self.weight @ hidden.permute(1, 2, 0) + self.bias

    def own_scores(self, standard: Tensor) -> Tensor:
        """As `scores`, where each head has cells of its own: (HEADS, cells, CHANNELS)."""
        weight, bias = (own.view(HEADS, _HIDDEN, -1) for own in self.hidden.parameters())
        return self.weight @ (weight @ standard.mT + bias).relu() + self.bias

    def pool(self, scores: Tensor) -> Tensor:
        """Logits, from (B, C, cells): the mean of the strongest."""
        strongest = scores.topk(min(STRONGEST, int(scores.shape[2])), 2).values
        return with_healthy(strongest.mean(2), self.healthy)

    def forward(self, cells: Tensor) -> Evidence:
        """Of one scan's (slices, h, w, CHANNELS)."""
        scores = self.scores(self.standardised(cells.reshape(-1, CHANNELS)))
        maps = scores.mean(0).reshape(1, -1, *map(int, cells.shape[:3]))
        return Evidence(self.pool(scores).mean(0, keepdim=True), with_healthy(maps, self.healthy))
