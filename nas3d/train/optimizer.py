"""The optimiser: Muon on convolution and linear weights and AdamW on the rest, or plain Adam."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nas3d.train.config import Config
from nas3d.train.muon import Muon

_CLIP_NORM = 2.0


class Optimizer:
    def __init__(self, network: nn.Module, config: Config) -> None:
        self.weights = [weight for weight in network.parameters() if weight.requires_grad]
        kernels = [weight for weight in self.weights if weight.ndim > 1]
        vectors = [{"params": [weight for weight in self.weights if weight.ndim <= 1]}]
        if config.optimizer == "muon":
            first: torch.optim.Optimizer = Muon(kernels, config.weight_decay)
        else:
            amsgrad = config.optimizer == "amsgrad"
            first = torch.optim.Adam(
                kernels, weight_decay=config.weight_decay, amsgrad=amsgrad, fused=True
            )
        self.parts = [first, torch.optim.AdamW(vectors, weight_decay=0, foreach=True)]

    def reset(self) -> None:
        for part in self.parts:
            part.state.clear()

    def step(self, rate: float) -> bool:
        """Apply and clear the gradients. If they are not finite, change nothing and say False."""
        finite = bool(nn.utils.clip_grad_norm_(self.weights, _CLIP_NORM, foreach=True).isfinite())
        if finite:
            for weight in self.weights:
                weight.grad = None if weight.grad is None else weight.grad.contiguous()
            for part in self.parts:
                part.param_groups[0]["lr"] = rate
                part.step()
        for weight in self.weights:
            weight.grad = None
        return finite


def optimizer_state(parts: Sequence[torch.optim.Optimizer]) -> dict[str, Tensor]:
    return {
        f"{number}.{index}.{name}": tensor
        for number, part in enumerate(parts)
        for index, tensors in part.state_dict()["state"].items()
        for name, tensor in tensors.items()
    }


def restore_optimizer(parts: Sequence[torch.optim.Optimizer], tensors: dict[str, Tensor]) -> None:
    states = [part.state_dict() for part in parts]
    for key, tensor in tensors.items():
        number, index, name = key.split(".")
        states[int(number)]["state"].setdefault(int(index), {})[name] = tensor
    for part, state in zip(parts, states, strict=True):
        part.load_state_dict(state)
