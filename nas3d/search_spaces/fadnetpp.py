"""FADNet++ (Wang et al., 2021): a correlation network, and a second one that learns its residual.

docs/papers.md lists where this differs from the paper.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nas3d.search_spaces.options import one_of
from nas3d.search_spaces.stereo_ops import (
    ConfidenceHead,
    Estimate,
    correlate_batch,
    imagenet_views,
    sizes,
    warp,
)
from nas3d.space import Cat, Choice, Conv, Width, conv_norm
from nas3d.space.values import outcomes

VARIANTS = {"t": (2, 1), "s": (4, 4), "m": (8, 8), "full": (16, 16)}  # encoder and decoder ratios
_SLOPE = 0.1
_LEAST_VARIANCE = 0.01  # of a convolution's inputs, as its norm takes them to have
_SHARPNESS = 2.0  # of the correlation, as scores for the loss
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

    def after_calibration(self) -> None:
        """Deep blocks may fall silent in training. Their norms then see no variance, and would
        magnify without bound whatever wakes them."""
        units: list[Any] = [x for x in (*self.body, self.shortcut) if isinstance(x, nn.Sequential)]
        for conv, norm, *_ in units:
            norm.running_var.clamp_(min=_LEAST_VARIANCE * conv.weight.square().sum((1, 2, 3)))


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
        self._pass_on(max(outcomes(width)))

    @torch.no_grad()
    def _pass_on(self, channel: int) -> None:
        """Start as bilinear upsampling of the disparity, which is that `channel` of the mix."""
        taps = torch.tensor([0.25, 0.75, 0.75, 0.25])
        self.disparity.weight.copy_(taps[:, None] * taps)
        self.mix.weight[0] = 0
        self.mix.weight[0, channel, 1, 1] = 1
        self.predict.weight.zero_()
        self.predict.weight[0, 0, 1, 1] = 1

    def forward(self, features: Tensor, disparity: Tensor, skip: Tensor) -> tuple[Tensor, Tensor]:
        features = F.leaky_relu(self.features(features), _SLOPE)
        features = self.mix(torch.cat([features, self.disparity(disparity), skip], 1))
        return features, self.predict(features)


class Decoder(nn.Module):
    def __init__(self, encoded: Sequence[Width], unit: Width) -> None:
        super().__init__()
        widths = [encoded[-1], *(unit * factor for factor in (16, 8, 4, 2, 1, 1))]
        self.predict = Conv(widths[0], 1)
        nn.init.zeros_(self.predict.weight)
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
    def __init__(self, widths: Sequence[Width], unit: Width, shifts: int, cosine: bool) -> None:
        super().__init__()
        self.shifts, self.cosine = shifts, cosine
        halvings = (ResBlock(widths[n], widths[n + 1], 2) for n in range(2))
        self.shared = nn.ModuleList([stem(3, widths[0]), *halvings])
        self.reduce = ResBlock(widths[2], widths[0])
        self.join = ResBlock(Cat(widths[0], shifts), widths[2])
        self.deeper = nn.ModuleList(map(dual, widths[2:], widths[3:]))
        self.decoder = Decoder(widths, unit)

    def forward(self, views: Tensor, batch: int) -> tuple[list[Tensor], Tensor]:
        *maps, eighth = descend(self.shared, [views])
        volume = correlate_batch(eighth, self.shifts, self.cosine)
        joined = self.join(
            torch.cat(
                [self.reduce(eighth[:batch]), F.leaky_relu(volume.permute(0, 3, 1, 2), _SLOPE)], 1
            )
        )
        return self.decoder(descend(self.deeper, [*(x[:batch] for x in maps), joined]))[0], volume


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
    """The supernet of all sizes up to the `largest`, or with a `variant` that network alone.

    `reach` is the disparity range in pixels. The defaults are the paper's.
    """

    def __init__(
        self,
        variant: str = "",
        largest: str = "full",
        reach: int = 320,
        correlation: str = "product",
    ) -> None:
        super().__init__()
        last = one_of("variant" if variant else "largest", variant or largest, *VARIANTS)
        self.reach = int(one_of("reach", reach, 96, 192, 320))
        cosine = one_of("correlation", correlation, "product", "cosine") == "cosine"
        ratios = [own for own in VARIANTS.values() if own <= VARIANTS[last]][-1 if variant else 0 :]
        encoder, decoder = map(Choice, ("encoder", "decoder"), zip(*ratios, strict=True))
        widths = [encoder * 2 ** (n + 1) for n in range(6)]
        self.first = NetC(widths, decoder * 2, self.reach // 8, cosine)
        self.second = NetS(widths, decoder * 2)
        self.confidence = ConfidenceHead(decoder * 2)

    def forward(self, left: Tensor, right: Tensor, max_disparity: int) -> Estimate:
        batch, _, height, width = sizes(left)
        # Not channels-last: there, torch 2.14's CPU kernel for a thin, strided 1x1 corrupts memory.
        views = imagenet_views(left, right, 64).contiguous()
        rough, volume = self.first(views, batch)
        residuals, features = self.second(*views.split(batch), rough[0])
        final = [coarse + residual for coarse, residual in zip(rough, residuals, strict=True)]
        full, *stages = (
            x[..., : -(-height // 2**n), : -(-width // 2**n)]
            for network in (final, rough)
            for n, x in enumerate(network)
        )
        confidence = self.confidence(features)[..., :height, :width]
        return Estimate(full, confidence, _SHARPNESS * volume.float(), 8, 8, tuple(stages))
