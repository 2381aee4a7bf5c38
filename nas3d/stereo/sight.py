"""The mask that every stereo graph puts on its network's confidence."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional as F

from nas3d.search_spaces.stereo_ops import pad_to, sizes

_SAMPLE_PX, _BLOCK = 4, 4  # the graph looks for blind blocks of so many samples a side


def sighted(view: Tensor) -> Tensor:
    """0 in blocks that are burnt out, or have nothing but one colour around them; elsewhere 1.

    `evidence.py` goes further, but a program that runs the graph alone has only this.
    """
    height, width = sizes(view)[2:]
    samples = pad_to(view[..., ::_SAMPLE_PX, ::_SAMPLE_PX], _BLOCK)
    highest, lowest = F.max_pool2d(samples, _BLOCK), -F.max_pool2d(-samples, _BLOCK)
    contrast = F.max_pool2d(highest, 5, 1, 2) + F.max_pool2d(-lowest, 5, 1, 2)
    seen = contrast.amax(1, True).clamp(0, 1) * (254 - lowest).amax(1, True).clamp(0, 1)
    return F.interpolate(seen, scale_factor=float(_SAMPLE_PX * _BLOCK))[..., :height, :width]
