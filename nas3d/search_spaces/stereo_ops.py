"""What stereo spaces share: their output, padding and correlation, in operators that export."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nas3d.space import Conv, Width, conv_norm

_IMAGENET = ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))
_COSINE_GAIN = 4.0
_TILES = (32, 24, 40, 16)  # left columns per matrix product, the fastest first


class Estimate(NamedTuple):
    """What a stereo space's `forward(left, right, max_disparity)` returns."""

    disparity: Tensor
    """(B, 1, H, W), in pixels of the input."""
    confidence: Tensor
    """(B, 1, H, W), from 0 to 1."""
    scores: Tensor | None = None
    """(B, h, w, levels) logits for disparities 0, `level_px`, ... They speed up training a lot."""
    level_px: float = 1.0
    cell_px: float = 1.0
    """The side of one of the h x w cells, which start at the image's top left corner."""
    stages: tuple[Tensor, ...] = ()
    """Earlier disparities for the loss: in pixels of the input, at its size or 1/2, 1/4, ..."""
    working_px: float = 1.0
    """The side of a pixel as the network sees it, if it resizes the views."""


class ConfidenceHead(nn.Module):
    """For a network published without confidence. It learns without changing the network."""

    def __init__(self, width: Width) -> None:
        super().__init__()
        self.judge = nn.Sequential(conv_norm(width, 8, 1), Conv(8, 1, bias=True))

    def forward(self, features: Tensor) -> Tensor:
        return self.judge(features.detach()).sigmoid()


def sizes(tensor: Tensor) -> list[int]:
    """The shape as plain numbers, which an exported graph holds as constants."""
    return [int(size) for size in tensor.shape]


def round_up(size: float, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def pad_to(image: Tensor, multiple: int) -> Tensor:
    """Repeat the last row and column until both sides divide by `multiple`."""
    height, width = sizes(image)[2:]
    if height % multiple == 0 and width % multiple == 0:
        return image
    return F.pad(image, (0, -width % multiple, 0, -height % multiple), mode="replicate")


def resize(image: Tensor, height: int, width: int) -> Tensor:
    if sizes(image)[2:] == [height, width]:
        return image
    return F.interpolate(image, (height, width), mode="bilinear")


def doubled(image: Tensor, mode: str) -> Tensor:
    """At twice the height and width.

    The pool changes no value. It moves ONNX Runtime into its blocked layout, where resizing is
    several times faster.
    """
    return F.interpolate(F.avg_pool2d(image, 1), scale_factor=2.0, mode=mode)


def imagenet_views(left: Tensor, right: Tensor, multiple: int) -> Tensor:
    """Both views in one batch, padded, and normalised by ImageNet's mean and deviation."""
    mean, deviation = left.new_tensor(_IMAGENET).view(2, 3, 1, 1)
    return pad_to((torch.cat([left, right]) - mean) / deviation, multiple)


def sample(image: Tensor, columns: Tensor, rows: Tensor, outside: str = "zeros") -> Tensor:
    """`image` between its pixels, at (B, h, w) places."""
    height, width = sizes(image)[2:]
    grid = torch.stack([(2 * columns + 1) / width - 1, (2 * rows + 1) / height - 1], -1)
    return F.grid_sample(image.float(), grid, padding_mode=outside, align_corners=False)


def warp(right: Tensor, disparity: Tensor) -> Tensor:
    """The right view as the left camera would see it."""
    batch, _, height, width = sizes(disparity)
    columns = torch.arange(width, device=right.device) - disparity.reshape(batch, height, width)
    rows = torch.arange(height, device=right.device, dtype=columns.dtype).view(1, height, 1)
    return sample(right, columns, rows.expand(batch, height, width), "border")


def pick_nearest(image: Tensor, height: int, width: int) -> Tensor:
    """Resize without blending, which would invent disparities between an edge's two sides."""
    if sizes(image)[2:] == [height, width]:
        return image
    # Columns are picked as rows: ONNX Runtime takes ten times as long along the last axis.
    for size in (width, height):
        image = image.transpose(2, 3)
        nearest = (2 * torch.arange(size, device=image.device) + 1) * sizes(image)[2] // (2 * size)
        image = image.index_select(2, nearest)
    return image


def unit_vectors(features: Tensor) -> Tensor:
    """(B, C, h, w) features as (B, h, w, C) vectors of length 1."""
    vectors = features.permute(0, 2, 3, 1)
    squares = (vectors * vectors).sum(-1)
    return vectors / (squares + 1e-4).sqrt()[..., None]


def correlate(left: Tensor, rights: list[Tensor], levels: int) -> Tensor:
    """Dot products of left(x) and right(x - level / n), as (B, h, w, levels); 0 outside the view.

    Features are (B, h, w, C). The n `rights` sample the right view at x, x + 1/n, and so on.
    Each tile of a row is one matrix product with the stretch of the right row that it can match,
    so the cost is linear in the width. The wanted entries form a slanted band, which becomes
    upright when the product is read with shorter rows.
    """
    batch, height, width, channels = sizes(left)
    phases = len(rights)
    tile = min(_TILES, key=lambda tile: width % tile > 0)
    tiles = math.ceil(width / tile)
    if tiles * tile > width:
        left = F.pad(left, (0, 0, 0, tiles * tile - width))
    slant = phases * (tile - 1)
    stretch = slant + levels + phases

    count = partial(torch.arange, device=left.device)
    position = count(tiles)[:, None] * tile * phases + slant - count(stretch)
    column = position % phases * width + position // phases
    column = torch.where((position >= 0) & (position < phases * width), column, phases * width)
    right = torch.cat([*rights, left.new_zeros(batch, height, 1, channels)], 2)
    right = right.index_select(2, column.flatten())

    product = left.reshape(-1, tile, channels) @ right.reshape(-1, stretch, channels).transpose(
        1, 2
    )
    band = product.reshape(-1, tile * stretch)[:, slant : slant + tile * (stretch - phases)]
    volume = band.reshape(batch, height, tiles * tile, stretch - phases)[..., :levels]
    return volume if tiles * tile == width else volume[:, :, :width]


def correlate_batch(features: Tensor, shifts: int, cosine: bool) -> Tensor:
    """The volume (B, h, w, shifts) of features (2B, C, h, w), left views first.

    The papers take the mean product. That favours strong features over like ones, which takes
    thousands of steps to unlearn; a `cosine` matches from the start.
    """
    if cosine:
        vectors, gain = unit_vectors(features - features.mean(1, True)), _COSINE_GAIN
    else:
        vectors, gain = features.permute(0, 2, 3, 1), 1 / sizes(features)[1]
    lefts, rights = vectors.split(sizes(features)[0] // 2)
    return correlate(gain * lefts, [rights], shifts)


def neighbour_differences(image: Tensor) -> Tensor:
    """(B, 1, h, w) → (B, 8, h, w): each of a pixel's neighbours minus the pixel."""
    height, width = sizes(image)[2:]
    padded = F.pad(image, (1, 1, 1, 1), mode="replicate")
    offsets = [(y, x) for y in range(3) for x in range(3) if (y, x) != (1, 1)]
    return torch.cat([padded[..., y : y + height, x : x + width] for y, x in offsets], 1) - image
