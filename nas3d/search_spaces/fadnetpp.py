"""FADNet++ (Wang et al., 2021): a correlation network, and a second one that learns its residual.

docs/papers.md lists where this differs from the paper.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nas3d.errors import Nas3dError
from nas3d.search_spaces.stereo_ops import (
    ConfidenceHead,
    Estimate,
    correlate,
    imagenet_views,
    sizes,
    warp,
)
from nas3d.space import Cat, Choice, Conv, Width, conv_norm

VARIANTS = {"t": (2, 1), "s": (4, 4), "m": (8, 8), "full": (16, 16)}  # encoder and decoder ratios
SHIFTS = 40  # at 1/8 size
_SLOPE = 0.1
_UNIT_PX = 16  # what a predictor's 1 means, so that its weights need not grow to hundreds


class ResBlock(nn.Module):
    def __init__(self, inputs: Width, outputs: Width, stride: int = 1) -> None:
        super().__init__()
        last = conv_norm(outputs, outputs, activation=None)
        self.body = nn.Sequential(conv_norm(inputs, outputs, stride=stride), last)
        self.shortcut: nn.Module = nn.Identity()
        if inputs is not outputs:
            self.shortcut = conv_norm(inputs, outputs, 1, stride=stride, activation=None)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


def dual(inputs: Width, outputs: Width) -> nn.Module:
    return nn.Sequential(ResBlock(inputs, outputs, 2), ResBlock(outputs, outputs))


def stem(inputs: int, outputs: Width) -> nn.Module:
    return nn.Sequential(Conv(inputs, outputs, 7, stride=2, bias=True), nn.LeakyReLU(_SLOPE))


class Level(nn.Module):
    def __init__(self, below: Width, skip: Width, width: Width) -> None:
        super().__init__()
        self.features = Conv(below, width, 4, stride=2, transposed=True)
        self.disparity = Conv(1, 1, 4, stride=2, transposed=True)
        self.mix = Conv(Cat(width, 1, skip), width, bias=True)
        self.predict = Conv(width, 1)

    def forward(self, features: Tensor, disparity: Tensor, skip: Tensor) -> tuple[Tensor, Tensor]:
        features = F.leaky_relu(self.features(features), _SLOPE)
        features = self.mix(torch.cat([features, self.disparity(disparity), skip], 1))
        return features, self.predict(features)


class Decoder(nn.Module):
    def __init__(self, encoded: Sequence[Width], unit: Width) -> None:
        super().__init__()
        widths = [encoded[-1], *(unit * factor for factor in (16, 8, 4, 2, 1, 1))]
        self.predict = Conv(widths[0], 1)
        self.levels = nn.ModuleList(map(Level, widths, [*encoded[-2::-1], 3], widths[1:]))

    def forward(self, maps: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        """From `maps` at full size to 1/64: disparities at those sizes, and the last features."""
        features = maps[-1]
        disparities = [self.predict(features)]
        for level, skip in zip(self.levels, maps[-2::-1], strict=True):
            features, disparity = level(features, disparities[0], skip)
            disparities.insert(0, disparity)
        return [_UNIT_PX * disparity.float() for disparity in disparities], features


def descend(blocks: nn.Module, maps: list[Tensor]) -> list[Tensor]:
    for block in blocks.children():
        maps = [*maps, block(maps[-1])]
    return maps


class NetC(nn.Module):
    def __init__(self, widths: Sequence[Width], unit: Width) -> None:
        super().__init__()
        halvings = (ResBlock(widths[n], widths[n + 1], 2) for n in range(2))
        self.shared = nn.ModuleList([stem(3, widths[0]), *halvings])
        self.reduce = ResBlock(widths[2], widths[0])
        self.join = ResBlock(Cat(widths[0], SHIFTS), widths[2])
        self.deeper = nn.ModuleList(map(dual, widths[2:], widths[3:]))
        self.decoder = Decoder(widths, unit)

    def forward(self, views: Tensor, batch: int) -> list[Tensor]:
        *maps, eighth = descend(self.shared, [views])
        lefts, rights = eighth.permute(0, 2, 3, 1).split(batch)
        volume = correlate(lefts / sizes(eighth)[1], [rights], SHIFTS).permute(0, 3, 1, 2)
        joined = self.join(
            torch.cat([self.reduce(eighth[:batch]), F.leaky_relu(volume, _SLOPE)], 1)
        )
        return self.decoder(descend(self.deeper, [*(x[:batch] for x in maps), joined]))[0]


class NetS(nn.Module):
    def __init__(self, widths: Sequence[Width], unit: Width) -> None:
        super().__init__()
        first = stem(11, widths[0]), ResBlock(widths[0], widths[1], 2)
        self.encoder = nn.ModuleList([*first, *map(dual, widths[1:], widths[2:])])
        self.decoder = Decoder(widths, unit)

    def forward(
        self, left: Tensor, right: Tensor, disparity: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        warped = warp(right, disparity)
        error = ((left - warped).square().sum(1, keepdim=True) + 1e-8).sqrt()
        inputs = torch.cat([left, right, warped, disparity / _UNIT_PX, error], 1)
        return self.decoder([left, *descend(self.encoder, [inputs])[1:]])


class FADNetPP(nn.Module):
    """The supernet of all sizes up to the `largest`, or with a `variant` that network alone."""

    reach = 8 * SHIFTS

    def __init__(self, variant: str = "", largest: str = "full") -> None:
        super().__init__()
        if (last := (variant or largest).lower()) not in VARIANTS:
            raise Nas3dError(f"a size must be one of {', '.join(VARIANTS)}, not '{last}'")
        ratios = [own for own in VARIANTS.values() if own <= VARIANTS[last]][-1 if variant else 0 :]
        encoder, decoder = map(Choice, ("encoder", "decoder"), zip(*ratios, strict=True))
        widths = [encoder * 2 ** (n + 1) for n in range(6)]
        self.first, self.second = NetC(widths, decoder * 2), NetS(widths, decoder * 2)
        self.confidence = ConfidenceHead(decoder * 2)

    def forward(self, left: Tensor, right: Tensor, max_disparity: int) -> Estimate:
        batch, _, height, width = sizes(left)
        # Not channels-last: there, torch 2.14's CPU kernel for a thin, strided 1x1 corrupts memory.
        views = imagenet_views(left, right, 64).contiguous()
        rough = self.first(views, batch)
        residuals, features = self.second(*views.split(batch), rough[0])
        final = [coarse + residual for coarse, residual in zip(rough, residuals, strict=True)]
        full, *stages = (
            x[..., : -(-height // 2**n), : -(-width // 2**n)]
            for network in (final, rough)
            for n, x in enumerate(network)
        )
        return Estimate(full, self.confidence(features)[..., :height, :width], stages=tuple(stages))
