"""Muon (Jordan et al., 2024), for many small kernels at once.

torch.optim.Muon launches some thirty kernels for each weight, which on a GPU takes longer than
the whole backward pass. Here weights of like size are padded with zeros, which changes no result,
and orthogonalised together.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_ADAMW_SIZE = 0.2
_NEGLIGIBLE = 1e-8  # products of smaller numbers underflow, which slows a CPU many times over


class Muon(torch.optim.Optimizer):
    def __init__(self, kernels: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__([{"params": kernels}], {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,), alike = self.param_groups, defaultdict(list)
        for kernel in (kernel for kernel in group["params"] if kernel.grad is not None):
            sides = (len(kernel), kernel.numel() // len(kernel))
            small = kernel.is_cuda and sides[0] <= 128 and sides[1] <= 2048
            alike["small" if small else sides].append(kernel)
            if not self.state[kernel]:
                self.state[kernel]["momentum_buffer"] = torch.zeros_like(kernel)
        for kernels in alike.values():
            self._update(kernels, group["lr"], group["weight_decay"])

    def _update(self, kernels: list[Tensor], rate: float, decay: float) -> None:
        gradients: list[Any] = [kernel.grad for kernel in kernels]
        momenta = [self.state[kernel]["momentum_buffer"] for kernel in kernels]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        ahead = torch._foreach_lerp(gradients, momenta, _MOMENTUM)
        sides = [(len(kernel), kernel.numel() // len(kernel)) for kernel in kernels]
        stack = kernels[0].new_zeros(len(kernels), *map(max, zip(*sides, strict=True)))
        views = [
            matrix[:rows, :columns].view(kernel.shape)
            for matrix, (rows, columns), kernel in zip(stack, sides, kernels, strict=True)
        ]
        torch._foreach_copy_(views, ahead)
        stack.copy_(_orthogonalised(stack))
        steps = torch._foreach_mul(
            views, [-rate * _ADAMW_SIZE * max(side) ** 0.5 for side in sides]
        )
        torch._foreach_mul_(kernels, 1 - rate * decay)
        torch._foreach_add_(kernels, steps)


def _orthogonalised(stack: Tensor) -> Tensor:
    if stack.shape[1] > stack.shape[2]:
        return _orthogonalised(stack.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x = stack / stack.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = x.hardshrink(_NEGLIGIBLE)
    if x.is_cuda or torch.cpu._is_avx512_bf16_supported():  # other CPUs emulate it, slowly
        x = x.bfloat16()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
