"""A depthwise 3D convolution that trains several times faster on a CPU than torch's own.

There, torch has a fast kernel for the forward pass alone. Both gradients are forward passes too.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Depthwise3d(nn.Conv3d):
    """For odd kernels at stride 1, padded to keep the size."""

    def forward(self, volume: Tensor) -> Tensor:
        learns = self.training and torch.is_grad_enabled()
        if not (learns and volume.is_cpu) or torch.is_autocast_enabled("cpu"):
            return super().forward(volume)
        weight = self.weight
        for axis in (2, 3, 4):  # the outer taps of a large kernel never meet a small volume
            taps = min(weight.shape[axis], 2 * volume.shape[axis] - 1)
            weight = weight.narrow(axis, (weight.shape[axis] - taps) // 2, taps)
        result = _Convolve.apply(volume, weight)
        return result if self.bias is None else result + self.bias.view(-1, 1, 1, 1)


def _slide(kernels: Tensor, volume: Tensor, padding: list[int]) -> Tensor:
    volume = volume.contiguous(memory_format=torch.channels_last_3d)
    return F.conv3d(volume, kernels, padding=padding, groups=len(kernels))


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, volume: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(volume, weight)
        context.padding = [taps // 2 for taps in weight.shape[2:]]
        return _slide(weight, volume, context.padding)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        volume, weight = context.saved_tensors
        size, padding = volume.shape[2:], context.padding
        each = _slide(gradient.reshape(-1, 1, *size), volume.reshape(1, -1, *size), padding)
        of_weight = each.reshape(len(volume), *weight.shape).sum(0)
        return _slide(weight.flip(2, 3, 4), gradient, padding), of_weight
