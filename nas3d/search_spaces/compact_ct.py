"""A whole-volume CT space: a small residual network whose stages follow the volume's shape."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from nas3d.search_spaces.ct_ops import Evidence, PeakHead, Skip
from nas3d.space import Choice, OneOf, Repeat, Width, conv_norm

_LONGEST_MAP = 12  # cells: halving stops here, which keeps CAM fine enough to read
_WIDTHS = ((8, 16), (16, 32), (32, 48), (32, 48, 64))
_BLOCK_VOXELS = 8000  # finer stages only halve: blocks there would take all the time


def block(name: str, width: Width) -> nn.Module:
    def conv(kernel: tuple[int, int, int]) -> nn.Module:
        return conv_norm(width, width, kernel, gain=0.5, rank=3)

    planes = nn.Sequential(conv((1, 3, 3)), conv((3, 1, 1)))
    return Skip(OneOf(name, {"flat": conv((1, 3, 3)), "split": planes, "cube": conv((3, 3, 3))}))


class CompactCt(nn.Module):
    def __init__(self, classes: int, size: Sequence[int]) -> None:
        super().__init__()
        width: Width = 1
        sides, stages = list(size), list[nn.Module]()
        while len(stages) < 2 or max(sides) > _LONGEST_MAP:
            name = f"stage{len(stages) + 1}"
            stride = tuple(2 if side > 4 and 3 * side > max(sides) else 1 for side in sides)
            sides = [side // step for side, step in zip(sides, stride, strict=True)]
            before, width = width, Choice(f"{name}.width", _WIDTHS[min(len(stages), 3)])
            kernel = tuple(2 + step for step in stride)
            stage = nn.Sequential(conv_norm(before, width, kernel, stride=stride, rank=3))
            if sides[0] * sides[1] * sides[2] <= _BLOCK_VOXELS:
                depths = (1, 2, 3) if stages and max(sides) <= _LONGEST_MAP else (0, 1)
                stage.append(self._blocks(name, width, depths))
            stages.append(stage)
        self.stages = nn.Sequential(*stages)
        self.head = PeakHead(width, classes)

    @staticmethod
    def _blocks(name: str, width: Width, depths: Sequence[int]) -> nn.Module:
        return Repeat(
            Choice(f"{name}.depth", depths), lambda i: block(f"{name}.block{i + 1}", width)
        )

    def forward(self, volume: Tensor) -> Evidence:
        return self.head(self.stages(volume))
