"""CovidNet3D (He et al., AAAI 2021): six cells of searchable 3D mobile inverted bottlenecks."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nas3d.search_spaces.ct_ops import Evidence, MeanHead, Skip
from nas3d.space import Conv, OneOf, conv_norm

SMALL = (24, 40, 80, 96, 192, 320)
LARGE = (32, 64, 128, 256, 512, 1024)
_BLOCKS = (4, 4, 4, 4, 4, 1)
_STRIDES = (2, 2, 2, 1, 2, 1)
_KERNELS_AND_EXPANSIONS = ((3, 3), (5, 3), (3, 4), (5, 4), (7, 3), (3, 6), (7, 4))

unit = partial(conv_norm, activation=nn.ReLU6, rank=3)


def mbconv(inputs: int, outputs: int, kernel: int, expansion: int, gain: float = 1.0) -> nn.Module:
    hidden = inputs * expansion
    depthwise: Any = unit(hidden, kernel=kernel)
    # Cells shrink by dropping voxels. Unless these start as blurs, a small shift changes all.
    bell = torch.exp(-((torch.arange(kernel) - kernel // 2) ** 2) / 1.5)
    blur = bell[:, None, None] * bell[:, None] * bell
    depthwise[0].weight.data = 0.2 * depthwise[0].weight.data + 0.3 * blur
    return nn.Sequential(
        *([unit(inputs, hidden, 1)] if expansion > 1 else []),
        depthwise,
        unit(hidden, outputs, 1, activation=None, gain=gain),
    )


def searchable(name: str, width: int, residual: bool) -> nn.Module:
    candidates: dict[str, nn.Module] = {"identity": nn.Identity()}
    for kernel, expansion in _KERNELS_AND_EXPANSIONS:
        body = mbconv(width, width, kernel, expansion, gain=0.1 if residual else 1.0)
        candidates[f"k{kernel}e{expansion}"] = Skip(body) if residual else body
    return OneOf(name, candidates)


class CovidNet3D(nn.Module):
    def __init__(self, widths: Sequence[int], classes: int, size: Sequence[int]) -> None:
        super().__init__()
        self.stem = nn.Sequential(unit(1, 32, stride=2), mbconv(32, 16, 3, 1))
        self.cells = nn.Sequential()
        before = 16
        for cell, (width, blocks, stride) in enumerate(zip(widths, _BLOCKS, _STRIDES, strict=True)):
            calibration = Conv(before, width, 1, stride=stride, rank=3)
            rest = (searchable(f"cell{cell + 1}.block{i + 1}", width, i > 0) for i in range(blocks))
            self.cells.append(nn.Sequential(calibration, *rest))
            before = width
        self.widen = unit(before, 1280, 1, gain=0.1)
        self.head = MeanHead(1280, classes, dropout=0.5)

    def forward(self, volume: Tensor) -> Evidence:
        return self.head(self.widen(self.cells(self.stem(volume))))
