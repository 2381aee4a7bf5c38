"""The default stereo space: train once, then extract a network for any budget.

The idea is EASNet's (Wang et al., ECCV 2022), on a far cheaper network. Shallow features are
correlated at 1/4 size. An hourglass, gated by the left view as in CoEx (Bangunharcana et al., IROS
2021), aggregates slabs of disparity that lie in the batch axis: every convolution is 2D and no
weight belongs to one disparity, so image size and disparity range are free.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nas3d.search_spaces.pretrained_features import PretrainedFeatures
from nas3d.search_spaces.stereo_ops import (
    Contest,
    Estimate,
    Residual,
    correlate,
    doubled,
    pad_to,
    pick_nearest,
    regroup,
    resize,
    round_up,
    sizes,
    unit_vectors,
)
from nas3d.search_spaces.stereo_refinement import LEVEL_PX, Refinement
from nas3d.space import Cat, Choice, Conv, Prefix, Repeat, Width, conv_norm

SLAB = 4  # levels in one slab at 1/8 size
STRIDE = 32  # of the coarsest scale, across the image and along disparity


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


class ElasticStereo(nn.Module):
    """`encoder` names a timm model whose features join the matching ones; `weights` is its file."""

    grown = (("refine.confidence",), ("refine.looks",))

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
        disparity, confidence, contest = self.refinement(scores, volume, stem, views)

        def restored(image: Tensor) -> Tensor:
            return pick_nearest(image[..., :rows, :columns], height, width)

        if contest:
            first, rival, logit = map(restored, contest)
            contest = Contest(first / ratio, rival / ratio, logit)
        confidence = self.refinement.confidence.resize(
            confidence[..., :rows, :columns], height, width
        )
        disparity, level_px, cell_px = restored(disparity) / ratio, LEVEL_PX / ratio, 4 / ratio
        return Estimate(disparity, confidence, scores, level_px, cell_px, contest=contest)
