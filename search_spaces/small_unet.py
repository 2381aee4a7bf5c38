"""A stereo space as a user writes one: a U-Net over a correlation volume.

    nas3d search search_spaces/small_unet.yaml --out runs/unet

The volume's levels are channels here, so this space always covers 96 px of disparity.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nas3d.search_spaces.stereo_ops import Estimate, correlate, pad_to, sizes, unit_vectors
from nas3d.space import Cat, Choice, Conv, OneOf, Repeat, Width, conv_norm

STRIDE = 4
LEVELS = 24


def block(name: str, width: Width) -> nn.Module:
    kernel = Choice(f"{name}.kernel", (3, 5))
    separable = nn.Sequential(conv_norm(width, kernel=kernel), conv_norm(width, width, 1))
    return OneOf(f"{name}.kind", {"separable": separable, "dense": conv_norm(width, width, kernel)})


class SmallUNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        features = Choice("features", (8, 16, 32))
        width = Choice("width", (16, 32, 48))
        self.features = nn.Sequential(
            conv_norm(3, 16, stride=2), conv_norm(16, features, stride=2, activation=None)
        )
        self.enter = conv_norm(Cat(LEVELS, features), width)
        self.down = nn.Sequential(
            conv_norm(width, width * 2, stride=2),
            Repeat(Choice("depth", (0, 1, 2)), lambda i: block(f"block{i}", width * 2)),
        )
        self.leave = Conv(Cat(width, width * 2), LEVELS, bias=True)

    def forward(self, left: Tensor, right: Tensor, max_disparity: int) -> Estimate:
        batch, _, height, width = sizes(left)
        features = self.features(pad_to(torch.cat([left, right]) / 128 - 1, 2 * STRIDE))
        lefts, rights = unit_vectors(features).split(batch)
        volume = correlate(lefts, [rights], LEVELS).permute(0, 3, 1, 2)  # (B, levels, h, w)

        fine = self.enter(torch.cat([volume, features[:batch]], 1))
        coarse = F.interpolate(self.down(fine), scale_factor=2.0)
        scores = (self.leave(torch.cat([fine, coarse], 1)) + 4 * volume).float()

        chances = scores.softmax(1)
        levels = torch.arange(LEVELS, device=left.device).view(1, -1, 1, 1)
        disparity, confidence = (
            F.interpolate(small, scale_factor=STRIDE, mode="bilinear")[..., :height, :width]
            for small in ((chances * levels).sum(1, True) * STRIDE, chances.amax(1, True))
        )
        return Estimate(disparity, confidence, scores.permute(0, 2, 3, 1), STRIDE, STRIDE)
