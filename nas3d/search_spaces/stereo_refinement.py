"""The end of the default stereo space: from scores at 1/4 size to disparity and confidence.

Convex upsampling is RAFT's (Teed and Deng, ECCV 2020).
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nas3d.search_spaces.stereo_ops import (
    Contest,
    Residual,
    doubled,
    neighbour_differences,
    pick_nearest,
    regroup,
    resize,
    sizes,
)
from nas3d.space import Choice, Conv, OneOf, Repeat, Width, conv_norm

LEVEL_PX = 2  # disparity between two levels of the volume
_PEAK_LEVELS = 2  # so many to either side of the best level belong to its peak
_EXPOSURE_PX = 16  # the side of the blocks in which the views' brightness is equalised
Result = tuple[Tensor, Tensor, Contest | None]  # disparity, confidence


class FirstLook(NamedTuple):
    """What is known before single pixels are checked."""

    views: list[Tensor]
    stem: Tensor
    """The left view's features at 1/2 size."""
    volume: Tensor
    probabilities: Tensor
    """(B, h, w, levels) at 1/4 size, as `volume` is."""
    best: Tensor
    """(B, h, w, 1): each cell's most probable level."""
    features: Tensor
    logit: Tensor
    """Of each cell's confidence."""
    disparity: Tensor
    """At full size."""


def _peak(probabilities: Tensor, level: Tensor) -> tuple[Tensor, Tensor]:
    """The probabilities of `level` and its two neighbours, (B, 3, h, w), and their mean disparity.

    A mean over all levels would smear edges.
    """
    levels = _around(level, 1, sizes(probabilities)[3])
    shares = probabilities.gather(-1, levels).permute(0, 3, 1, 2)
    mean = (shares * levels.permute(0, 3, 1, 2)).sum(1, True) / shares.sum(1, True).clamp(min=1e-20)
    return shares, LEVEL_PX * mean


def _around(level: Tensor, reach: int, levels: int) -> Tensor:
    return (level + torch.arange(-reach, reach + 1, device=level.device)).clamp(0, levels - 1)


def _mismatch(views: list[Tensor], disparity: Tensor) -> Tensor:
    """Each pixel less its match at `disparity`. Green stands for grey."""
    left, right = (view[:, 1:2] for view in views)
    width = sizes(disparity)[3]
    columns = torch.arange(width, device=left.device) + 0.5 - disparity
    return left - right.gather(3, columns.clamp(0, width - 1).long())


def _steps(disparity: Tensor) -> Tensor:
    return disparity - F.pad(disparity[..., :-1], (1, 0))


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

    def forward(self, look: FirstLook) -> Result:
        confidence = F.interpolate(look.logit.sigmoid(), scale_factor=4.0, mode="bilinear")
        return look.disparity, confidence, None


class PixelConfidence(nn.Module):
    """Checks each pixel against its match, so that a pole is trusted and its rim is not."""

    resize = staticmethod(pick_nearest)

    def __init__(self, width: Width) -> None:
        super().__init__()
        self.checks = conv_norm(2, 32, 6, stride=4, activation=None)
        self.context = conv_norm(width, 32, 1, activation=None)
        self.offsets = Conv(32, 16, 1)
        nn.init.zeros_(self.offsets.weight)

    def forward(self, look: FirstLook) -> Result:
        disparity = look.disparity.detach()
        checks = [_mismatch(look.views, disparity).abs() / 32, _steps(disparity) / 4]
        hidden = F.relu(self.checks(torch.cat(checks, 1).tanh()) + self.context(look.features))
        confidence = (look.logit + self.offsets(hidden).float()).sigmoid()
        return look.disparity, F.pixel_shuffle(confidence, 4), None


class SecondLook(nn.Module):
    """Each pixel chooses between its disparity and a rival, by how well each of them matches.

    A cell on an edge, a pole or a gap has two peaks among its levels. The rival is the peak that
    the pixel did not take. The choice is hard, so it puts no point between two surfaces.
    """

    resize = staticmethod(pick_nearest)

    def __init__(self, cell_width: Width, stem_width: Width) -> None:
        super().__init__()
        width = Choice("second.width", (16, 32))
        self.checks = conv_norm(4, width, 4, stride=2, activation=None)
        self.detail = conv_norm(stem_width, width, 1, activation=None)
        self.context = conv_norm(cell_width, width, 1, activation=None)
        self.peaks = conv_norm(4, width, activation=None)
        self.blocks = Repeat(Choice("second.depth", (1, 2, 3)), lambda n: Residual(width, 2**n))
        self.head = Conv(width, 4 * 2**2, 1, bias=True)
        nn.init.zeros_(self.head.weight)

    def forward(self, look: FirstLook) -> Result:
        first = look.disparity.detach()
        rival, peaks = self._rival(look, first)
        own, other = (_mismatch(look.views, disparity) for disparity in (first, rival))
        exposure = F.interpolate(F.avg_pool2d(own, _EXPOSURE_PX), scale_factor=float(_EXPOSURE_PX))
        checks = [(mismatch - exposure).abs() / 24 for mismatch in (own, other)]
        checks += [(rival - first) / 8, _steps(first) / 4]

        x = self.checks(regroup(torch.cat(checks, 1).tanh(), 4)) + self.detail(look.stem)
        cells = self.context(look.features) + self.peaks(regroup(peaks, 4))
        x = self.blocks(F.relu(x + doubled(cells, "nearest")))
        outputs = F.pixel_shuffle(self.head(x).float().contiguous(), 2)
        logit, first_shift, rival_shift, certainty = outputs.split(1, 1)
        disparity = torch.where(logit > 0, rival + rival_shift, first + first_shift)
        return disparity, certainty.sigmoid(), Contest(look.disparity, rival, logit)

    @staticmethod
    def _rival(look: FirstLook, first: Tensor) -> tuple[Tensor, Tensor]:
        """Each pixel's rival, and for each cell the weight and the similarity of its two peaks."""
        probabilities = look.probabilities.detach()
        levels = torch.arange(sizes(probabilities)[3], device=first.device)
        apart = ((levels[:, None] - levels).abs() > _PEAK_LEVELS).float()
        second = (probabilities * F.embedding(look.best[..., 0], apart)).argmax(-1, keepdim=True)
        disparities, facts = [], []
        for level in (look.best, second):
            shares, disparity = _peak(probabilities, level)
            disparities.append(F.interpolate(disparity, scale_factor=4.0))
            similarity = look.volume.detach().gather(-1, level).permute(0, 3, 1, 2)
            facts += [shares.sum(1, True).sqrt(), similarity]
        a, b = disparities
        return torch.where((first - a).abs() < (first - b).abs(), b, a), torch.cat(facts, 1)


class Refinement(nn.Module):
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
        once = OneOf(
            "refine.confidence", {"cell": CellConfidence(), "pixel": PixelConfidence(width)}
        )
        self.confidence: Any = OneOf("refine.looks", {1: once, 2: SecondLook(width, stem_width)})

    def forward(self, scores: Tensor, volume: Tensor, stem: Tensor, views: list[Tensor]) -> Result:
        best, probabilities = scores.argmax(-1, keepdim=True), scores.softmax(-1)
        shares, disparity = _peak(probabilities, best)
        window = _around(best, _PEAK_LEVELS, sizes(scores)[3])
        similarity = volume.gather(-1, window).permute(0, 3, 1, 2)

        steps = (neighbour_differences(disparity.detach()) / 6).tanh()
        evidence = self.evidence(regroup(torch.cat([shares, similarity, steps], 1), 16))
        features = self.blocks(F.relu(evidence + self.detail(stem)))
        residual, logit = self.head(features).float().contiguous().split(1, 1)
        disparity = self.upsample(disparity + residual, features)
        return self.confidence(
            FirstLook(views, stem, volume, probabilities, best, features, logit, disparity)
        )
