"""The elastic layers. `rank` is the number of spatial axes: 2 for images, 3 for volumes."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Mapping
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from nas3d.errors import Nas3dError
from nas3d.space.binding import Binding, Layer, shell, stock
from nas3d.space.depthwise import Depthwise3d
from nas3d.space.values import Arch, Choice, Width, outcomes, resolve, segments

PerAxis = Width | tuple[Width, ...]
_CONVS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
_TRANSPOSED = {1: nn.ConvTranspose1d, 2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}
_NORMS = {1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}


class _Channels:
    """One axis of a weight. A subnet keeps the leading channels of each segment of `width`."""

    def __init__(self, width: Width) -> None:
        self.parts = segments(width)
        sizes = [outcomes(part) for part in self.parts]
        for size in set().union(*sizes):
            if not isinstance(size, int) or size < 1:
                raise Nas3dError(f"a width must be a positive whole number, and can be {size!r}")
        self.sizes: list[int] = [max(options) for options in sizes]
        self.total = sum(self.sizes)

    def take(self, tensor: Tensor, axis: int, arch: Arch) -> Tensor:
        kept = [resolve(part, arch) for part in self.parts]
        if kept == self.sizes:
            return tensor
        if len(kept) == 1:
            return tensor.narrow(axis, 0, kept[0])
        pieces = zip(tensor.split(self.sizes, axis), kept, strict=True)
        return torch.cat([piece.narrow(axis, 0, size) for piece, size in pieces], axis)

    def presence(self, binding: Binding, like: Tensor) -> Tensor | None:
        kept = [resolve(part, binding) for part in self.parts]
        gates = [binding.presence(part, size) for part, size in zip(self.parts, kept, strict=True)]
        if all(gate is None for gate in gates):
            return None
        pairs = zip(gates, kept, strict=True)
        return torch.cat([like.new_ones(size) if gate is None else gate for gate, size in pairs])


class _Blend(nn.Module):
    """The weighted sum of what several modules make of the same inputs."""

    def __init__(self, modules: Iterable[nn.Module], weights: Iterable[Tensor]) -> None:
        super().__init__()
        self.members, self.weights = nn.ModuleList(modules), list(weights)

    def forward(self, *inputs: Any) -> Any:
        outputs = [member(*inputs) for member in self.members]
        if isinstance(outputs[0], Tensor):
            return self._sum(outputs)
        return tuple(map(self._sum, zip(*outputs, strict=True)))

    def _sum(self, tensors: Iterable[Tensor]) -> Any:
        return sum(tensor * weight for tensor, weight in zip(tensors, self.weights, strict=True))


class _First(nn.Module):
    def forward(self, x: Tensor, *_: Any) -> Tensor:
        return x


class Conv(Layer):
    """A convolution, padded to keep the size at stride 1. Smaller kernels are the centre taps.

    Without `outputs` it is depthwise. If `transposed`, it enlarges by its stride. Unless `padded`,
    it only gives the places where its whole kernel lies inside the input.
    """

    blends = ("inputs", "outputs", "kernel")

    def __init__(
        self,
        inputs: Width,
        outputs: Width | None = None,
        kernel: PerAxis = 3,
        *,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        transposed: bool = False,
        padded: bool = True,
        rank: int = 2,
    ) -> None:
        super().__init__()
        self.inputs, self.outputs, self.rank, self.transposed = inputs, outputs, rank, transposed
        self.padded = padded
        self.kernel, self.stride, self.dilation = (
            item if isinstance(item, tuple) else (item,) * rank
            for item in (kernel, stride, dilation)
        )
        taps = [outcomes(size) for size in self.kernel]
        if len(taps) != rank or any(len({size % 2 for size in axis}) > 1 for axis in taps):
            raise Nas3dError(f"kernel {kernel} must have {rank} axes, each all odd or all even")
        self._rows = _Channels(inputs if outputs is None else outputs)
        self._columns = _Channels(1 if outputs is None else inputs)
        shape = (self._rows.total, self._columns.total, *map(max, taps))
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        self.weight = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(shape[0])) if bias else None

    def bind(self, binding: Binding) -> nn.Module:
        kernel, stride, dilation = resolve((self.kernel, self.stride, self.dilation), binding)
        weight = self._columns.take(self._rows.take(self.weight, 0, binding), 1, binding)
        masks = []
        for axis, size in enumerate(kernel, start=2):
            if size < weight.shape[axis]:
                weight = weight.narrow(axis, (weight.shape[axis] - size) // 2, size)
            if (rings := binding.presence(self.kernel[axis - 2], size)) is not None:
                taps = rings[torch.arange(1 - size, size, 2).abs()]
                masks.append(taps.view(-1, *[1] * (weight.ndim - 1 - axis)))
        if masks:
            weight = weight * reduce(torch.minimum, masks)
        bias = None if self.bias is None else self._rows.take(self.bias, 0, binding)
        groups = len(weight) if self.outputs is None else 1
        swapped = self.transposed and self.outputs is not None
        margins = [d * (k - 1) // 2 for k, d in zip(kernel, dilation, strict=True)]
        kind: Callable[..., nn.Module] = (_TRANSPOSED if self.transposed else _CONVS)[self.rank]
        keeps_size = self.padded and {*stride, *dilation, *(size % 2 for size in kernel)} == {1}
        if kind is nn.Conv3d and self.outputs is None and keeps_size:
            kind = Depthwise3d
        return stock(
            kind,
            {"weight": weight.transpose(0, 1) if swapped else weight, "bias": bias},
            in_channels=weight.shape[1] * groups,
            out_channels=len(weight),
            kernel_size=kernel,
            stride=stride,
            padding=tuple(margin * self.padded for margin in margins),
            dilation=dilation,
            groups=groups,
            bias=bias is not None,
        )


class Norm(Layer):
    """Batch normalisation whose scale starts at `gain`. Statistics come with extraction."""

    blends = ("width",)

    def __init__(self, width: Width, *, gain: float = 1.0, rank: int = 2) -> None:
        super().__init__()
        self.width, self.rank = width, rank
        self._channels = _Channels(width)
        self.weight = nn.Parameter(torch.full((self._channels.total,), gain))
        self.bias = nn.Parameter(torch.zeros(self._channels.total))

    def bind(self, binding: Binding) -> nn.Module:
        weight, bias = (self._channels.take(t, 0, binding) for t in (self.weight, self.bias))
        # A width's gate acts here: before the norm, it would be normalised away.
        if (gate := self._channels.presence(binding, weight)) is not None:
            weight, bias = weight * gate, bias * gate
        return stock(
            _NORMS[self.rank],
            {"weight": weight, "bias": bias},
            num_features=len(weight),
            track_running_stats=False,
        )


class OneOf(Layer):
    """One of several modules, by name. List them from the cheapest to the dearest."""

    blends = ("choice",)

    def __init__(self, name: str, candidates: Mapping[Any, nn.Module]) -> None:
        super().__init__()
        self.choice = Choice(name, candidates)
        self.candidates = nn.ModuleList(candidates.values())

    def bind(self, binding: Binding) -> nn.Module:
        if (gates := binding.gates(self.choice)) is not None:
            return _Blend(map(binding, self.candidates), gates)
        return binding(self.candidates[self.choice.options.index(self.choice.resolve(binding))])


def without_choices(module: nn.Module, names: Container[str]) -> nn.Module:
    """`module` on the same weights, with each `OneOf` in `names` replaced by its first option."""
    copies: dict[nn.Module, nn.Module] = {}

    def copy(part: nn.Module) -> nn.Module:
        if isinstance(part, OneOf) and part.choice.name in names:
            return copy(part.candidates[0])
        if part not in copies:
            copies[part] = shell(part)
            children = part._modules.items()
            copies[part]._modules.update({n: copy(c) for n, c in children if c is not None})
        return copies[part]

    return copy(module)


class Prefix(Layer):
    """The first `count` of `modules`, as an `nn.ModuleList`: the scales of a pyramid, say."""

    def __init__(self, count: Width, modules: Iterable[nn.Module]) -> None:
        super().__init__()
        self.count = count
        self.members = nn.ModuleList(modules)
        if not outcomes(count) <= set(range(len(self.members) + 1)):
            raise Nas3dError(f"{count} must lie between 0 and the {len(self.members)} modules")

    def bind(self, binding: Binding) -> nn.Module:
        return nn.ModuleList(map(binding, list(self.members)[: resolve(self.count, binding)]))

    def __iter__(self) -> Any:
        return self.forward()


class Repeat(Prefix):
    """`block(0)`, `block(1)` and so on, `depth` of them, as an `nn.Sequential`.

    Each block must keep its input's shape.
    """

    blends = ("count",)

    def __init__(self, depth: Width, block: Callable[[int], nn.Module]) -> None:
        super().__init__(depth, map(block, range(max(outcomes(depth)))))

    def bind(self, binding: Binding) -> nn.Module:
        blocks = list(super().bind(binding).children())
        if (gates := binding.presence(self.count, len(blocks))) is not None:
            pairs = zip(blocks, gates, strict=True)
            blocks = [_Blend((block, _First()), (gate, 1 - gate)) for block, gate in pairs]
        return nn.Sequential(*blocks)


def conv_norm(
    inputs: Width,
    outputs: Width | None = None,
    kernel: PerAxis = 3,
    *,
    stride: PerAxis = 1,
    activation: Callable[[], nn.Module] | None = nn.ReLU,
    gain: float = 1.0,
    rank: int = 2,
) -> nn.Sequential:
    """A convolution, its norm and, unless it is None, an activation."""
    return nn.Sequential(
        Conv(inputs, outputs, kernel, stride=stride, rank=rank),
        Norm(inputs if outputs is None else outputs, gain=gain, rank=rank),
        *([activation()] if activation else []),
    )
