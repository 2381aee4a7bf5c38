"""A local CT network. A cell sees only the voxels around it, so its map is its evidence."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from nas3d.search_spaces.ct_ops import Evidence, with_healthy
from nas3d.space import Choice, Conv, Derived, Repeat, Value, Width

STRONGEST = 8  # cells, which alone make a scan's logits


class LocalCt(nn.Module):
    """With thick slices, it is `flat`: a cell sees three slices, and there is one for each slice.

    If the first class is `healthy`, no cell speaks for it: it is what is left when none is strong.
    """

    def __init__(self, classes: int, flat: Value, healthy: bool) -> None:
        super().__init__()
        first, second, third = (
            Choice(f"local.width{number}", widths)
            for number, widths in enumerate(((8, 16), (24, 32), (32, 48, 64)), start=1)
        )
        kernel = (Derived(lambda thick: 1 if thick else 3, flat), 3, 3)
        halving = (Derived(lambda thick: 1 if thick else 2, flat), 2, 2)
        self.reach: Any = Derived(lambda thick: (1 if thick else 5, 5, 5), flat)
        """Voxels from a cell's centre to its edge."""
        self.strides: Any = Derived(lambda thick: (1 if thick else 4, 4, 4), flat)
        self.healthy = healthy
        self.layers = nn.Sequential(
            _layer(1, first, kernel, halving),
            _layer(first, second, kernel),
            _layer(second, third, 3, halving),
            Repeat(Choice("local.depth", (1, 2)), lambda _: _layer(third, third, 1)),
            Conv(third, classes - healthy, 1, bias=True, rank=3),
        )

    def cells(self, patches: Tensor) -> Tensor:
        """The evidence for each class but the healthy one, wherever a whole cell fits."""
        return self.layers(4 * patches - 2)

    def padded(self, volume: Tensor) -> Tensor:
        return F.pad(volume, [reach for reach in self.reach[::-1] for _ in range(2)])

    def pool(self, cells: Tensor) -> Tensor:
        """Logits, from (B, C, cells): the soft maximum of the strongest."""
        strongest = cells.topk(min(STRONGEST, int(cells.shape[2])), 2).values
        return with_healthy((strongest * strongest.softmax(2)).sum(2), self.healthy)

    def forward(self, volume: Tensor) -> Evidence:
        cells = self.cells(self.padded(volume))
        return Evidence(self.pool(cells.flatten(2)), with_healthy(cells, self.healthy))


def _layer(inputs: Width, outputs: Width, kernel: Any, stride: Any = 1) -> nn.Module:
    """Without a norm, so that a patch gives the same result alone as in its scan."""
    conv = Conv(inputs, outputs, kernel, stride=stride, bias=True, padded=False, rank=3)
    nn.init.kaiming_uniform_(conv.weight)
    return nn.Sequential(conv, nn.ReLU())
