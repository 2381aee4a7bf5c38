"""Muon on convolution and linear weights, AdamW on the rest, and their learning-rate schedule."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_WARM_UP_STEPS = 50
_DECAY_SHARE = 0.7
_CLIP_NORM = 2.0


def rate_factor(step: int, steps: int) -> float:
    """Warms up, holds, then falls linearly to 0."""
    warm_up = min(_WARM_UP_STEPS, steps / 10)
    return min(1, (step + 1) / warm_up, (steps - step) / (_DECAY_SHARE * steps))


class Optimizer:
    def __init__(self, network: nn.Module, weight_decay: float) -> None:
        self._weights = [weight for weight in network.parameters() if weight.requires_grad]
        # Muon takes matrices, so it gets flat views that share each kernel's memory.
        self._matrices = {w: w.detach().view(len(w), -1) for w in self._weights if w.ndim > 1}
        vectors = [weight for weight in self._weights if weight.ndim <= 1]
        self.parts: list[torch.optim.Optimizer] = [
            torch.optim.Muon(
                [{"params": list(self._matrices.values())}],
                weight_decay=weight_decay,
                adjust_lr_fn="match_rms_adamw",
            ),
            torch.optim.AdamW([{"params": vectors}], weight_decay=0, foreach=True),
        ]

    def step(self, rate: float) -> bool:
        """Apply and clear the gradients. If they are not finite, change nothing and say False."""
        finite = bool(nn.utils.clip_grad_norm_(self._weights, _CLIP_NORM, foreach=True).isfinite())
        if finite:
            for weight, matrix in self._matrices.items():
                matrix.grad = None if weight.grad is None else weight.grad.reshape(matrix.shape)
            for part in self.parts:
                part.param_groups[0]["lr"] = rate
                part.step()
        for weight in self._weights:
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
