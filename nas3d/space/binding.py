"""The one walk over a space: from elastic modules and an architecture to an ordinary network."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, TypeVar

from torch import Tensor, nn

from nas3d.space.values import Arch, Choice, Option, Width, resolve

ModuleT = TypeVar("ModuleT", bound=nn.Module)
# By module, then by the names of the choices that it read, then by their options.
Traced = dict[nn.Module, dict[tuple[str, ...], dict[tuple[Option, ...], nn.Module]]]


class Layer(nn.Module):
    """A module that owns its largest weights, and runs only once it is bound."""

    blends: tuple[str, ...] = ()
    """The attributes whose choices `bind` can weigh softly, instead of picking one option."""

    def bind(self, binding: Binding) -> nn.Module:
        """An ordinary module for `binding`'s architecture, on slices of this layer's weights."""
        raise NotImplementedError

    def forward(self, *inputs: Any) -> Any:
        raise TypeError(f"{type(self).__name__} is elastic: run Space.bind(arch) instead")


class Binding(Mapping[str, Option]):
    """An architecture on its way through a space. Call it on a module to bind that module."""

    def __init__(self, arch: Arch) -> None:
        self._arch = arch
        self._bound: dict[nn.Module, nn.Module] = {}
        self.used: dict[str, Option] = {}

    def __getitem__(self, name: str) -> Option:
        self.used[name] = self._arch[name]
        return self.used[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arch)

    def __len__(self) -> int:
        return len(self._arch)

    def __call__(self, module: nn.Module) -> nn.Module:
        if module not in self._bound:
            self._bound[module] = self._twin(module)
        return self._bound[module]

    def gates(self, choice: Choice) -> Tensor | None:
        """In a relaxation, the weight of each of the choice's options."""
        return None

    def presence(self, size: Width, count: int) -> Tensor | None:
        """In a relaxation, the weight of `size` exceeding each of 0 to `count` - 1."""
        return None

    def _twin(self, module: nn.Module) -> nn.Module:
        if isinstance(module, Layer):
            return module.bind(self)
        twin = shell(module)
        vars(twin).update({name: resolve(item, self) for name, item in vars(twin).items()})
        for name, child in module._modules.items():
            twin._modules[name] = None if child is None else self(child)
        return twin


class Tracer(Binding):
    """Finds the choices that are `used`. It keeps the parts that few choices decide, so its
    networks are quick to make, but may have stale weights."""

    _FEW = 8

    def __init__(self, arch: Arch, known: Traced) -> None:
        super().__init__(arch)
        self._known = known

    def __call__(self, module: nn.Module) -> nn.Module:
        known = self._known.setdefault(module, {})
        for names, twins in known.items():
            if (options := tuple(self._arch[name] for name in names)) in twins:
                self.used.update(zip(names, options, strict=True))
                return twins[options]
        outer, self.used = self.used, {}
        twin = self._twin(module)
        if len(self.used) <= self._FEW:
            known.setdefault(tuple(self.used), {})[tuple(self.used.values())] = twin
        self.used |= outer
        return twin


def stock(
    kind: Callable[..., nn.Module], tensors: dict[str, Tensor | None], **options: Any
) -> nn.Module:
    """`kind(**options)` computing with `tensors`, which keep their path to the supernet."""
    module = shell(_blank(kind, **options))
    module._parameters.update(tensors)  # type: ignore[arg-type]
    return module


@lru_cache(maxsize=4096)
def _blank(kind: Callable[..., nn.Module], **options: Any) -> nn.Module:
    return kind(**options, device="meta")


def shell(module: ModuleT) -> ModuleT:
    """A copy that shares tensors and children with `module`, but not the tables that hold them."""
    twin = object.__new__(type(module))
    for name, item in vars(module).items():
        vars(twin)[name] = item.copy() if isinstance(item, dict | set) else item
    return twin
