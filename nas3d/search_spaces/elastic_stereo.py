"""The default stereo space: train once, then extract a network for any budget.

The idea is EASNet's (Wang et al., ECCV 2022), on a far cheaper network. Shallow features are
correlated at 1/4 size. An hourglass, gated by the left view as in CoEx (Bangunharcana et al., IROS
2021), aggregates slabs of disparity that lie in the batch axis: every convolution is 2D and no
weight belongs to one disparity, so image size and disparity range are free. Convex upsampling is
RAFT's (Teed and Deng, ECCV 2020).
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nas3d.search_spaces.pretrained_features import PretrainedFeatures
from nas3d.search_spaces.stereo_ops import (
    Estimate,
    correlate,
    doubled,
    neighbour_differences,
    pad_to,
    pick_nearest,
    resize,
    round_up,
    sizes,
    unit_vectors,
)
from nas3d.space import Cat, Choice, Conv, OneOf, Prefix, Repeat, Width, conv_norm

LEVEL_PX = 2  # disparity between two levels of the volume
SLAB = 4  # levels in one slab at 1/8 size
STRIDE = 32  # of the coarsest scale, across the image and along disparity


def regroup(volume: Tensor, channels: int) -> Tensor:
    """Move disparity between the batch and channel axes. Channels-last memory trains faster."""
    volume = volume.reshape(-1, channels, *sizes(volume)[2:])
    return volume.contiguous(memory_format=torch.channels_last)


def green(view: Tensor) -> Tensor:
    """Cut as rows, or ONNX Runtime would pick it pixel by pixel from the interleaved input."""
    batch, _, height, width = sizes(view)
    return view.reshape(batch, 1, -1, width)[:, :, height : 2 * height]


class Residual(nn.Module):
    def __init__(self, width: Width, kernel: Width = 3) -> None:
        super().__init__()
        self.body = conv_norm(width, width, kernel, activation=None, gain=0.5)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.body(x))


class GatedBlock(nn.Module):
    """Spreads evidence across the image where the left view allows it, then along disparity."""

    def __init__(self, width: Width, context: Width, kernel: Width) -> None:
        super().__init__()
        self.across = conv_norm(width, width, kernel)
        self.gate = Conv(context, width, 1, bias=True)
        self.along = conv_norm(width, width, (3, 1), activation=None, gain=0.5)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        batch, (_, channels, height, width) = sizes(context)[0], sizes(x)
        gate = self.gate(context).sigmoid().reshape(batch, channels, 1, height * width)
        y = self.across(x).reshape(batch, -1, channels, height * width).transpose(1, 2)
        y = self.along(y * gate)  # (B, C, slabs, h·w)
        return F.relu(x + y.transpose(1, 2).reshape(-1, channels, height, width))


class Scale(nn.Module):
    """One scale of the hourglass. It takes groups of `fold` slabs from the scale above."""

    def __init__(
        self,
        name: str,
        above: Scale | Features,
        widths: tuple[int, ...],
        depths: tuple[tuple[int, ...], tuple[int, ...]],
        kernels: tuple[int, ...],
    ) -> None:
        super().__init__()
        self.fold = 2 if isinstance(above, Scale) else 1
        self.slab_width: Width = Choice(f"{name}.width", widths)
        self.context_width: Width = Choice(f"{name}.context", (32, 64))
        kernel = Choice(f"{name}.kernel", kernels) if len(kernels) > 1 else kernels[0]
        folded = Cat(*[above.slab_width] * self.fold)

        def block(_: int) -> GatedBlock:
            return GatedBlock(self.slab_width, self.context_width, kernel)

        self.context = nn.Sequential(
            conv_norm(above.context_width, self.context_width, stride=2),
            Repeat(Choice(f"{name}.context_depth", (0, 1)), lambda _: Residual(self.context_width)),
        )
        self.enter = conv_norm(folded, self.slab_width, stride=2)
        self.down = Repeat(Choice(f"{name}.down", depths[0]), block)
        self.up = Repeat(Choice(f"{name}.up", depths[1]), block)
        self.leave = conv_norm(self.slab_width, folded, 1, activation=None)

    def forward(self, volume: Tensor, context: Tensor, below: list[Scale]) -> Tensor:
        """A correction for `volume` (B·slabs, C, h, w), still at half its height and width."""
        channels = sizes(volume)[1]
        context = self.context(context)
        x = self.enter(regroup(volume, channels * self.fold))
        for block in self.down:
            x = block(x, context)
        if below:
            x = F.relu(x + doubled(below[0](x, context, below[1:]), "nearest"))
        for block in self.up:
            x = block(x, context)
        return regroup(self.leave(x), channels)


class Features(nn.Module):
    """Matching features of both views, and their cosine volume."""

    slab_width = SLAB

    def __init__(self, encoder: str, weights: str) -> None:
        super().__init__()
        self.stem_width = 16
        self.context_width = width = Choice("features.width", (16, 32))
        self.stem = conv_norm(3, self.stem_width, Choice("features.kernel", (3, 5)), stride=2)
        self.encode = nn.Sequential(
            conv_norm(self.stem_width, width, stride=2),
            Repeat(Choice("features.depth", (0, 1)), lambda _: Residual(width)),
        )
        self.pretrained = PretrainedFeatures(encoder, weights, width) if encoder else None
        self.embed = conv_norm(width, width, activation=None)

    def forward(self, views: list[Tensor], levels: int) -> tuple[Tensor, Tensor, Tensor]:
        """The volume (B, h, w, levels) at 1/4 size, and the left features at 1/4 and 1/2.

        Each view goes alone: joining and splitting them costs as much as the stem.
        """
        stem, right = (self.stem(view - 128) for view in views)  # its norm sets the scale
        shifted = F.pad(right[..., 1:], (0, 1))  # the right view, 2 px further on
        encoded = [self.encode(x) for x in (stem, right, shifted)]
        if self.pretrained:
            wider = [self.pretrained(view) for view in views]
            encoded = [x + y for x, y in zip(encoded, [*wider, wider[1]], strict=True)]
        left, *rights = (unit_vectors(self.embed(x)) for x in encoded)
        return correlate(left, rights, levels), encoded[0], stem


class ConvexUpsample(nn.Module):
    """Each of a cell's `factor`² pixels moves from the cell's disparity towards its neighbours'."""

    CENTRE = 0.01  # the cell's own weight; sigmoids stay finite in half precision, unlike exp

    def __init__(self, width: Width, factor: int) -> None:
        super().__init__()
        self.factor = factor
        self.logits = Conv(width, 8 * factor**2, 1, bias=True)
        assert self.logits.bias is not None
        nn.init.constant_(self.logits.bias, -6.0)

    def forward(self, disparity: Tensor, features: Tensor) -> Tensor:
        batch, _, height, width = sizes(disparity)
        weights = self.logits(features).sigmoid().float().contiguous()
        weights = weights.reshape(batch, -1, 8, height, width)
        pull = (weights * neighbour_differences(disparity).contiguous()[:, None]).sum(2)
        moved = F.pixel_shuffle(disparity + pull / (weights.sum(2) + self.CENTRE), self.factor)
        return moved if self.factor == 4 else F.interpolate(moved, scale_factor=4 / self.factor)


class CellConfidence(nn.Module):
    """One confidence for each cell, blended between cells."""

    resize = staticmethod(resize)

    def forward(self, logit: Tensor, *_: Any) -> Tensor:
        return F.interpolate(logit.sigmoid(), scale_factor=4.0, mode="bilinear")


class PixelConfidence(nn.Module):
    """Checks each pixel against its match, so that a pole is trusted and its rim is not."""

    resize = staticmethod(pick_nearest)

    def __init__(self, width: Width) -> None:
        super().__init__()
        self.checks = conv_norm(2, 32, 6, stride=4, activation=None)
        self.context = conv_norm(width, 32, 1, activation=None)
        self.offsets = Conv(32, 16, 1)
        nn.init.zeros_(self.offsets.weight)

    def forward(
        self, logit: Tensor, features: Tensor, disparity: Tensor, views: list[Tensor]
    ) -> Tensor:
        left, right = map(green, views)  # it stands for grey
        disparity, width = disparity.detach(), sizes(disparity)[3]
        columns = torch.arange(width, device=left.device) + 0.5 - disparity
        matched = right.gather(3, columns.clamp(0, width - 1).long())
        steps = disparity - F.pad(disparity[..., :-1], (1, 0))
        checks = torch.cat([(left - matched).abs() / 32, steps / 4], 1).tanh()
        hidden = F.relu(self.checks(checks) + self.context(features))
        return F.pixel_shuffle((logit + self.offsets(hidden).float()).sigmoid(), 4)


class Refinement(nn.Module):
    """From scores at 1/4 size to full-size disparity and confidence."""

    def __init__(self, stem_width: Width) -> None:
        super().__init__()
        width = Choice("refine.width", (16, 32, 48))
        self.evidence = conv_norm(16, width, activation=None)
        self.detail = conv_norm(stem_width, width, 4, stride=2, activation=None)
        self.blocks = Repeat(Choice("refine.depth", (0, 1, 2, 3)), lambda _: Residual(width))
        self.head = Conv(width, 2, 1, bias=True)
        self.upsample = OneOf(
            "refine.upsample", {"half": ConvexUpsample(width, 2), "full": ConvexUpsample(width, 4)}
        )
        self.confidence: Any = OneOf(
            "refine.confidence", {"cell": CellConfidence(), "pixel": PixelConfidence(width)}
        )

    def forward(
        self, scores: Tensor, volume: Tensor, stem: Tensor, views: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        # The best level and its two neighbours only: a mean over all levels would smear edges.
        best = scores.argmax(-1, keepdim=True)
        window = (best + torch.arange(-2, 3, device=best.device)).clamp(0, sizes(scores)[3] - 1)
        peak = window[..., 1:4]
        probabilities = scores.softmax(-1).gather(-1, peak).permute(0, 3, 1, 2)  # (B, 3, h, w)
        similarity = volume.gather(-1, window).permute(0, 3, 1, 2)
        level = (probabilities * peak.permute(0, 3, 1, 2)).sum(1, keepdim=True)
        disparity = LEVEL_PX * level / probabilities.sum(1, keepdim=True)

        steps = (neighbour_differences(disparity.detach()) / 6).tanh()
        evidence = self.evidence(regroup(torch.cat([probabilities, similarity, steps], 1), 16))
        features = self.blocks(F.relu(evidence + self.detail(stem)))
        residual, certainty = self.head(features).float().contiguous().split(1, 1)
        disparity = self.upsample(disparity + residual, features)
        return disparity, self.confidence(certainty, features, disparity, views)


class ElasticStereo(nn.Module):
    """`encoder` names a timm model whose features join the matching ones; `weights` is its file."""

    grown = (("refine.confidence",),)

    def __init__(self, encoder: str = "", weights: str = "") -> None:
        super().__init__()
        self.resolution: Any = Choice("resolution", [eighths / 8 for eighths in range(4, 13)])
        self.recordable = not encoder  # a training step may be replayed as a CUDA graph
        self.features = Features(encoder, weights)
        eighth = Scale("scale8", self.features, (16, 32), ((0, 1), (0, 1, 2)), (3,))
        sixteenth = Scale("scale16", eighth, (16, 32, 48), ((1, 2), (0, 1, 2)), (3,))
        coarsest = Scale("scale32", sixteenth, (32, 48, 64), ((1, 2), (0, 1)), (3, 5))
        self.scales = Prefix(Choice("scales", (2, 3)), [eighth, sixteenth, coarsest])
        self.trust = nn.Parameter(torch.tensor(2.0))  # in the raw correlation
        self.refinement = Refinement(self.features.stem_width)

    def forward(self, left: Tensor, right: Tensor, max_disparity: int) -> Estimate:
        height, width = sizes(left)[2:]
        rows, columns = (max(1, round(size * self.resolution)) for size in (height, width))
        ratio = columns / width
        views = [pad_to(resize(view, rows, columns), STRIDE) for view in (left, right)]
        levels = round_up(max_disparity * self.resolution, STRIDE) // LEVEL_PX

        volume, context, stem = self.features(views, levels)
        first, *below = self.scales
        coarse = first(regroup(volume.permute(0, 3, 1, 2), SLAB), context, below)
        aggregated = doubled(regroup(coarse, levels), "bilinear")
        scores = (aggregated.permute(0, 2, 3, 1) + volume * self.trust).float()
        disparity, confidence = self.refinement(scores, volume, stem, views)

        disparity = pick_nearest(disparity[..., :rows, :columns], height, width) / ratio
        confidence = self.refinement.confidence.resize(
            confidence[..., :rows, :columns], height, width
        )
        return Estimate(
            disparity, confidence, scores, LEVEL_PX / ratio, 4 / ratio, working_px=1 / ratio
        )
