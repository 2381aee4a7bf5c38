"""The stereo loss. Pixels whose truth is not finite never count."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from nas3d.search_spaces.stereo_ops import Estimate, warp
from nas3d.stereo.metrics import THIN_NEARER_PX, THIN_WIDTH_PX

_DISPARITY_WEIGHT = 4.0
_HIDDEN_WEIGHT = 0.2  # what only the left camera sees is a guess, and would fill the loss
_THIN_WEIGHT = 5.0  # or a pole would lose its cell's vote to what lies behind it
_CONFIDENCE_WEIGHT = 0.6
_NOISE = 20.0  # a window of less variance than this, in grey levels, says little
# Confidence is the chance of an error below so many working pixels. A subnet cannot tell its
# resolution, so in the input's pixels the low ones would teach the high ones to doubt.
_RIGHT_WITHIN_PX = 2


def stereo_loss(
    estimate: Estimate,
    truth: Tensor,
    teacher: Estimate | None = None,
    distill: float = 0,
    weights: Sequence[float] = (),
    robust: bool = True,
) -> Tensor:
    """`weights` go to the result and then to its stages, over and over; without, it alone counts.

    The `robust` loss is the log of the error, and cross-entropy on the scores; else smooth L1.
    """
    known = truth.isfinite()
    thin = torch.where(_thin(truth) & robust, _THIN_WEIGHT, 1.0)
    care = torch.where(_hidden(truth) & robust, _HIDDEN_WEIGHT, thin)
    truth = torch.where(known, truth, 0)
    weight = known / known.sum().clamp(min=1)
    right = (estimate.disparity - truth).abs() < _RIGHT_WITHIN_PX * estimate.working_px
    confidence = estimate.confidence.float().clamp(1e-5, 1 - 1e-5)
    log_likelihood = torch.where(right, confidence, 1 - confidence).log()
    loss = -_CONFIDENCE_WEIGHT * (log_likelihood * weight * thin).sum()
    weight = weight * care

    stages = (estimate.disparity, *estimate.stages)
    for disparity, factor in zip(
        stages, itertools.cycle(weights) if weights else [1], strict=False
    ):
        target, share = truth, weight
        if disparity.shape != truth.shape:  # a coarser stage, still in full-size pixels
            side = 2 ** math.ceil(
                math.log2(max(truth.shape[n] / disparity.shape[n] for n in (2, 3)))
            )
            sums = F.pad(torch.cat([truth * weight, weight], 1), (0, side - 1, 0, side - 1))
            total, share = F.avg_pool2d(sums, side, divisor_override=1).split(1, 1)
            target = total / share.clamp(min=1e-20)
        if robust:
            penalty = _DISPARITY_WEIGHT * (disparity - target).abs().log1p()
        else:
            penalty = F.smooth_l1_loss(disparity, target, reduction="none")
        loss = loss + factor * (penalty * share).sum()

    if robust and estimate.scores is not None:
        target = _level_targets(estimate, truth, weight)
        if teacher and teacher.scores is not None and teacher.scores.shape == target.shape:
            cells = F.interpolate(care, target.shape[1:3], mode="area").permute(0, 2, 3, 1)
            taught = teacher.scores.detach().softmax(-1) * (cells / cells.numel())
            target, teacher = target.lerp(taught, distill), None
        loss = loss - (target * F.log_softmax(estimate.scores, -1)).sum()
    if teacher:  # its scores are of no use here, but its disparity is
        gap = (estimate.disparity - teacher.disparity.detach()).abs()
        loss = loss + distill * (gap.log1p() * care).mean()
    return loss


def photometric_loss(disparity: Tensor, left: Tensor, right: Tensor, truth: Tensor) -> Tensor:
    """How unlike the views are once `disparity` has aligned them, where there is no truth.

    Correlation within small windows is blind to exposure. What the right camera cannot see, as
    `disparity` has it, does not count.
    """
    counted = ~truth.isfinite() & ~_hidden(disparity.detach())
    a, b = left.mean(1, keepdim=True), warp(right.mean(1, keepdim=True), disparity)
    means = F.avg_pool2d(torch.cat([a, b, a * a, b * b, a * b], 1), 5, 1, 2, False, False)
    mean_a, mean_b, aa, bb, ab = means.split(1, 1)
    spread = aa - mean_a**2 + bb - mean_b**2
    likeness = (2 * (ab - mean_a * mean_b) + _NOISE) / (spread + _NOISE)
    return ((1 - likeness).clamp(max=1) * counted).mean()


def _hidden(disparity: Tensor) -> Tensor:
    """Where a pixel falls outside the right view, or behind a nearer one. Unknown ones do not."""
    columns = torch.arange(disparity.shape[3], device=disparity.device) - disparity
    known = columns.isfinite()
    leftmost_later = torch.where(known, columns, math.inf).flip(3).cummin(3).values.flip(3)
    return known & ((columns < 0) | (columns >= leftmost_later + 1))


def _thin(truth: Tensor) -> Tensor:
    """As `thin_structures`, on the device."""
    window, padding = (1, THIN_WIDTH_PX), (0, THIN_WIDTH_PX // 2)
    farthest = -F.max_pool2d(-truth.nan_to_num(math.inf), window, 1, padding)
    return truth - F.max_pool2d(farthest, window, 1, padding) > THIN_NEARER_PX


def _level_targets(estimate: Estimate, truth: Tensor, weight: Tensor) -> Tensor:
    """Each pixel's `weight`, shared between the two levels around its truth in its cell."""
    assert estimate.scores is not None
    batch, height, width, levels = estimate.scores.shape
    rows, columns = (
        ((torch.arange(pixels, device=truth.device) + 0.5) / estimate.cell_px)
        .long()
        .clamp(max=n - 1)
        for pixels, n in zip(truth.shape[2:], (height, width), strict=True)
    )
    images = torch.arange(batch, device=truth.device).view(-1, 1, 1, 1)
    level = (truth / estimate.level_px).clamp(0, levels - 1.001)
    below = (
        ((images * height + rows[:, None]) * width + columns) * levels + level.long()
    ).flatten()
    upper = (level.frac() * weight).flatten()
    target = torch.zeros(estimate.scores.numel(), device=truth.device)
    target.scatter_add_(0, below, weight.flatten() - upper).scatter_add_(0, below + 1, upper)
    return target.view_as(estimate.scores)
