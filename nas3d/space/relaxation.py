"""A binding whose choices also carry gates, through which architecture logits get gradients."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from nas3d.errors import Nas3dError
from nas3d.space.binding import Binding
from nas3d.space.values import Arch, Choice, Width, choices_in, resolve


def gumbel_softmax(logits: Tensor, temperature: float, uniform: Tensor) -> Tensor:
    """A relaxed sample (Jang et al., ICLR 2017), in float32 and finite for any `uniform` noise."""
    if not temperature > 0:
        raise Nas3dError(f"the temperature must be above 0, not {temperature}")
    noise = -(-uniform.float().clamp(1e-7, 1 - 1e-7).log()).log()
    return ((logits.float() + noise) / temperature).softmax(-1)


class Relaxation(Binding):
    """Runs all options of the choices in `gates`, weighted by them, and one of every other."""

    def __init__(self, arch: Arch, gates: Mapping[str, Tensor]) -> None:
        super().__init__(arch)
        self._gates = gates

    def gates(self, choice: Choice) -> Tensor | None:
        return self._gates.get(choice.name)

    def presence(self, size: Width, count: int) -> Tensor | None:
        choices = {c.name: c.options for c in choices_in(size) if c.name in self._gates}
        if not choices:
            return None
        shares, sizes = [], []
        for picks in itertools.product(*(enumerate(options) for options in choices.values())):
            named = dict(zip(choices, picks, strict=True))
            shares.append(math.prod(self._gates[name][index] for name, (index, _) in named.items()))
            sizes.append(resolve(size, {**self, **{name: o for name, (_, o) in named.items()}}))
        weights = torch.stack(shares)  # type: ignore[arg-type]
        reached = torch.tensor(sizes)[:, None] > torch.arange(count)
        return (weights[:, None] * reached.to(weights)).sum(0)
