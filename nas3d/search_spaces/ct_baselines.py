"""CovidNet3D's baselines, as spaces without choices.

ResNet3D101 and DenseNet3D121 follow Hara et al. (CVPR 2018), MC3_18 Tran et al. (CVPR 2018).
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from nas3d.search_spaces.ct_ops import MeanHead
from nas3d.space import Conv, Norm, conv_norm

unit = partial(conv_norm, rank=3)
Stride = tuple[int, int, int]


class ResidualBlock(nn.Module):
    def __init__(self, body: nn.Module, inputs: int, outputs: int, stride: Stride) -> None:
        super().__init__()
        self.body = body
        same = inputs == outputs and max(stride) == 1
        self.shortcut = (
            nn.Identity() if same else unit(inputs, outputs, 1, stride=stride, activation=None)
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.shortcut(x) + self.body(x)).relu()


def _stem() -> nn.Module:
    return nn.Sequential(unit(1, 64, 7, stride=(1, 2, 2)), nn.MaxPool3d(3, 2, 1))


def resnet3d101(classes: int, size: Sequence[int]) -> nn.Module:
    layers, inputs = [_stem()], 64
    for stage, blocks in enumerate((3, 4, 23, 3)):
        width = 64 * 2**stage
        for index in range(blocks):
            stride = (2, 2, 2) if stage and not index else (1, 1, 1)
            body = nn.Sequential(
                unit(inputs, width, 1),
                unit(width, width, stride=stride),
                unit(width, 4 * width, 1, activation=None, gain=0.1),
            )
            layers.append(ResidualBlock(body, inputs, 4 * width, stride))
            inputs = 4 * width
    return nn.Sequential(*layers, MeanHead(inputs, classes))


def mc3_18(classes: int, size: Sequence[int]) -> nn.Module:
    layers, inputs = list[nn.Module]([unit(1, 64, (3, 7, 7), stride=(1, 2, 2))]), 64
    for stage in range(4):
        width, kernel = 64 * 2**stage, (1, 3, 3) if stage else (3, 3, 3)
        for index in range(2):
            stride = (1, 2, 2) if stage and not index else (1, 1, 1)
            body = nn.Sequential(
                unit(inputs, width, kernel, stride=stride),
                unit(width, width, kernel, activation=None),
            )
            layers.append(ResidualBlock(body, inputs, width, stride))
            inputs = width
    return nn.Sequential(*layers, MeanHead(inputs, classes))


def _preactivated(inputs: int, outputs: int, kernel: int) -> nn.Module:
    return nn.Sequential(Norm(inputs, rank=3), nn.ReLU(), Conv(inputs, outputs, kernel, rank=3))


class DenseLayer(nn.Module):
    GROWTH = 32

    def __init__(self, inputs: int) -> None:
        super().__init__()
        hidden = 4 * self.GROWTH
        self.body = nn.Sequential(
            _preactivated(inputs, hidden, 1), _preactivated(hidden, self.GROWTH, 3)
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.body(x)], 1)


def densenet3d121(classes: int, size: Sequence[int]) -> nn.Module:
    layers, width = [_stem()], 64
    sides = [-(-side // step) for side, step in zip(size, (2, 4, 4), strict=True)]
    for stage, count in enumerate((6, 12, 24, 16)):
        if stage:
            window = [min(side, 2) for side in sides]  # an axis of one voxel is left as it is
            sides = [side // step for side, step in zip(sides, window, strict=True)]
            layers += [_preactivated(width, width // 2, 1), nn.AvgPool3d(window)]  # type: ignore[arg-type]
            width //= 2
        for _ in range(count):
            layers.append(DenseLayer(width))
            width += DenseLayer.GROWTH
    return nn.Sequential(*layers, Norm(width, rank=3), nn.ReLU(), MeanHead(width, classes))
