"""EASNet (Wang et al., ECCV 2022): an elastic feature pyramid under AANet's aggregation.

docs/papers.md lists where this differs from the paper.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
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
    resize,
    sample,
    sizes,
    warp,
)
from nas3d.space import Binding, Choice, Conv, Derived, Layer, Norm, Prefix, Width, conv_norm, stock

# Of the pyramid's four stages, and of the refinement.
WIDTHS = {"published": ((24, 32, 64, 128), 32), "light": ((16, 16, 32, 64), 8)}
KERNELS = (3, 5, 7)
MODULES, PLAIN_MODULES = 6, 3
_SHARPNESS = 2.0  # a level's first score is its own cost times this
leaky = partial(nn.LeakyReLU, 0.2)


def eights(width: Width) -> Width:
    return Derived(lambda value: max(8, (value + 4) // 8 * 8), width)


class Depthwise(Layer):
    """A smaller kernel is the centre of the next larger one, times a learned matrix."""

    def __init__(self, width: Width, most: int, kernel: Choice, stride: int) -> None:
        super().__init__()
        self.width, self.kernel, self.stride = width, kernel, stride
        self.weight = nn.Parameter(torch.empty(most, 1, 7, 7).uniform_(-1 / 7, 1 / 7))
        # Each is kept as its difference from the identity, to which weight decay then pulls it.
        self.to5, self.to3 = nn.Parameter(torch.zeros(25, 25)), nn.Parameter(torch.zeros(9, 9))

    def bind(self, binding: Binding) -> nn.Module:
        width, kernel = self.width.resolve(binding), self.kernel.resolve(binding)  # type: ignore[union-attr]
        weight = self.weight[:width]
        for side, change in ((5, self.to5), (3, self.to3)):
            if side >= int(kernel):
                centre = weight[..., 1:-1, 1:-1].flatten(1)
                weight = (centre + centre @ change).view(width, 1, side, side).float()
        options = {"stride": self.stride, "padding": int(kernel) // 2, "groups": width}
        channels = {"in_channels": width, "out_channels": width, "kernel_size": kernel}
        return stock(nn.Conv2d, {"weight": weight}, **channels, **options, bias=False)


class Bottleneck(nn.Module):
    def __init__(self, name: str, inputs: int, outputs: int, stride: int, excite: bool) -> None:
        super().__init__()
        hidden = eights(Choice(f"{name}.expand", (2, 4, 6, 8)) * inputs)
        self.residual = stride == 1
        self.expand = conv_norm(inputs, hidden, 1)
        self.depthwise = Depthwise(hidden, 8 * inputs, Choice(f"{name}.kernel", KERNELS), stride)
        self.norm = Norm(hidden)
        self.excite = nn.Sequential()
        if excite:
            squeezed = eights(hidden // 4)
            self.excite.extend(
                [
                    Conv(hidden, squeezed, 1, bias=True),
                    nn.ReLU(),
                    Conv(squeezed, hidden, 1, bias=True),
                ]
            )
        gain = 0.1 if self.residual else 1.0
        self.project = conv_norm(hidden, outputs, 1, activation=None, gain=gain)

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.norm(self.depthwise(self.expand(x))))
        if self.excite:
            y = y * F.hardsigmoid(self.excite(y.mean((2, 3), keepdim=True)))
        return x + self.project(y) if self.residual else self.project(y)

    @torch.no_grad()
    def sort_channels(self) -> None:
        """Hidden channels by the weight that the projection gives them. The function is kept."""
        reading: list[Any] = [self.project[0], *self.excite[:1]]
        order = reading[0].weight.abs().sum((0, 2, 3)).argsort(descending=True, stable=True)
        for module in (self.expand, self.depthwise, self.norm, self.excite[2:]):
            for name, weight in module.named_parameters():
                if not name.startswith("to"):
                    weight.copy_(weight[order])
        for conv in reading:
            conv.weight.copy_(conv.weight[:, order])


def stage(widths: Sequence[int], index: int) -> nn.Module:
    name, width = f"stage{index + 1}", widths[index]
    first = (widths[index - 1], width, 2) if index else (3, width, 3)
    blocks = (
        Bottleneck(f"{name}.block{n + 1}", *((width, width, 1) if n else first), index % 2 == 1)
        for n in range(4)
    )
    return Prefix(Choice(f"{name}.depth", (2, 3, 4)), blocks)


class DeformableConv(nn.Module):
    """Modulated deformable 3x3 convolution (Zhu et al., CVPR 2019), as sampling and a 1x1."""

    GROUPS, DILATION = 2, 2

    def __init__(self, width: int) -> None:
        super().__init__()
        self.offsets = Conv(width, self.GROUPS * 27, dilation=self.DILATION, bias=True)
        nn.init.zeros_(self.offsets.weight)
        self.mix = Conv(9 * width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = sizes(x)
        moves = self.offsets(x).float().reshape(batch * self.GROUPS, 3, 9, height, width)
        down, across, mask = moves.split(1, 1)
        taps = torch.arange(9, device=x.device).view(9, 1, 1)
        rows = torch.arange(height, device=x.device)[:, None] + (taps // 3 - 1) * self.DILATION
        columns = torch.arange(width, device=x.device) + (taps % 3 - 1) * self.DILATION
        places = (
            (grid + move).reshape(-1, 9 * height, width)
            for grid, move in ((columns, across), (rows, down))
        )
        sampled = sample(x.reshape(batch * self.GROUPS, -1, height, width), *places)
        sampled = sampled * (2 * mask.sigmoid()).reshape(-1, 1, 9 * height, width)
        return self.mix(sampled.reshape(batch, 9 * channels, height, width))


class Aggregation(nn.Module):
    """A residual bottleneck at each scale, and then each scale sums them all."""

    def __init__(self, scales: Choice, shifts: Sequence[int], deformable: bool) -> None:
        super().__init__()

        def bottleneck(width: int) -> nn.Module:
            middle = DeformableConv(width) if deformable else Conv(width, width)
            last = conv_norm(width, width, 1, activation=None, gain=0.1)
            return nn.Sequential(conv_norm(width, width, 1), middle, Norm(width), nn.ReLU(), last)

        def bridge(source: int, target: int) -> nn.Module:
            inputs, outputs = shifts[source], shifts[target]
            if source >= target:
                same = source == target
                return (
                    nn.Identity()
                    if same
                    else conv_norm(inputs, outputs, 1, activation=None, gain=0.1)
                )
            halvings = [
                conv_norm(inputs, inputs, stride=2, activation=leaky)
                for _ in range(target - source - 1)
            ]
            return nn.Sequential(
                *halvings, conv_norm(inputs, outputs, stride=2, activation=None, gain=0.1)
            )

        self.within = Prefix(scales, map(bottleneck, shifts))
        self.across = Prefix(
            scales, (Prefix(scales, (bridge(s, t) for s in range(4))) for t in range(4))
        )

    def forward(self, volumes: list[Tensor]) -> list[Tensor]:
        volumes = [F.relu(x + body(x)) for x, body in zip(volumes, self.within, strict=True)]
        fused = []
        for target, bridges in zip(volumes, self.across, strict=True):
            parts = (
                resize(f(x), *sizes(target)[2:]) for x, f in zip(volumes, bridges, strict=True)
            )
            fused.append(F.leaky_relu(sum(parts, next(parts)), 0.2))
        return fused


class Dilated(nn.Module):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        first, second = (Conv(width, width, dilation=dilation) for _ in range(2))
        self.body = nn.Sequential(first, Norm(width), leaky(), second, Norm(width, gain=0.1))

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(x + self.body(x), 0.2)


class Refinement(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.image, self.disparity = (conv_norm(n, width // 2, activation=leaky) for n in (6, 1))
        self.blocks = nn.Sequential(*(Dilated(width, n) for n in (1, 2, 4, 8, 1, 1)))
        self.residual = Conv(width, 1, bias=True)

    def forward(self, disparity: Tensor, views: Tensor, batch: int) -> tuple[Tensor, Tensor]:
        left, right = views.split(batch)
        disparity = enlarged(disparity, left)
        seen = self.image(torch.cat([warp(right, disparity) - left, left], 1))
        features = self.blocks(torch.cat([seen, self.disparity(disparity)], 1))
        return F.relu(disparity + self.residual(features).float()), features


def enlarged(disparity: Tensor, like: Tensor) -> Tensor:
    return resize(disparity, *sizes(like)[2:]) * (sizes(like)[3] / sizes(disparity)[3])


def head(shifts: int) -> nn.Module:
    conv = Conv(shifts, shifts, 1, bias=True)
    conv.weight.data = _SHARPNESS * nn.init.dirac_(conv.weight.data)
    return conv


class EASNet(nn.Module):
    """`reach` is the disparity range in pixels. The defaults are the paper's."""

    def __init__(
        self, widths: str = "published", reach: int = 192, correlation: str = "product"
    ) -> None:
        super().__init__()
        stages, refinement = WIDTHS[one_of("widths", widths, *WIDTHS)]
        self.reach = int(one_of("reach", reach, 96, 192))
        self.cosine = one_of("correlation", correlation, "product", "cosine") == "cosine"
        self.shifts = [self.reach // (3 * 2**n) for n in range(4)]
        scales = Choice("scales", (2, 3, 4))
        self.pyramid = Prefix(scales, (stage(stages, n) for n in range(4)))
        self.aggregation = nn.Sequential(
            *(Aggregation(scales, self.shifts, n >= PLAIN_MODULES) for n in range(MODULES))
        )
        self.heads = Prefix(scales, map(head, self.shifts))
        self.halved, self.full = Refinement(refinement), Refinement(refinement)
        self.confidence = ConfidenceHead(refinement)

    def forward(self, left: Tensor, right: Tensor, max_disparity: int) -> Estimate:
        batch, _, height, width = sizes(left)
        views = features = imagenet_views(left, right, 24)
        volumes = []
        for blocks, shifts in zip(self.pyramid, self.shifts, strict=False):
            for block in blocks:
                features = block(features)
            volumes.append(correlate_batch(features, shifts, self.cosine).permute(0, 3, 1, 2))
        scores = [
            score(x).float() for x, score in zip(self.aggregation(volumes), self.heads, strict=True)
        ]
        stages = [
            (x.softmax(1) * torch.arange(shifts, device=x.device).view(-1, 1, 1)).sum(1, True)
            for x, shifts in zip(scores, self.shifts, strict=False)
        ]
        halved, _ = self.halved(stages[0], F.avg_pool2d(views, 2), batch)
        full, features = self.full(halved, views, batch)
        earlier = tuple(enlarged(x, views)[..., :height, :width] for x in (halved, *stages))
        confidence = self.confidence(features)[..., :height, :width]
        logits = scores[0].permute(0, 2, 3, 1)
        return Estimate(full[..., :height, :width], confidence, logits, 3, 3, earlier)
