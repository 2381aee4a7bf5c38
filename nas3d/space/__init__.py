"""The search-space DSL. `docs/search-spaces.md` is its guide."""

from nas3d.space.binding import Binding, Layer, stock
from nas3d.space.layers import Conv, Norm, OneOf, Prefix, Repeat, conv_norm
from nas3d.space.space import Space
from nas3d.space.values import Arch, Cat, Choice, Derived, Option, Value, Width

__all__ = [
    "Arch",
    "Binding",
    "Cat",
    "Choice",
    "Conv",
    "Derived",
    "Layer",
    "Norm",
    "OneOf",
    "Option",
    "Prefix",
    "Repeat",
    "Space",
    "Value",
    "Width",
    "conv_norm",
    "stock",
]
