"""Gumbel-softmax search, as in CovidNet3D (He et al., AAAI 2021)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from nas3d.errors import Nas3dError
from nas3d.space import Arch, Option, Space
from nas3d.space.relaxation import gumbel_softmax
from nas3d.train.config import Config, pinned_choices
from nas3d.train.optimizer import optimizer_state, restore_optimizer
from nas3d.train.schedule import Moment
from nas3d.train.strategy import Strategy
from nas3d.train.task import Batch, Task

Table = Mapping[str, Sequence[float]]  # a number for each option of each choice
_WARM_UP = 0.15  # of the steps: until then, untrained weights would only mislead the logits


class Gumbel(Strategy):
    """Weights learn on one half of the training data, and architecture logits on the other."""

    halves = (0, 1)

    def __init__(self, space: Space, task: Task, config: Config, log_costs: Table) -> None:
        super().__init__(space, task, space.largest())
        self.config, self.log_costs = config, log_costs
        self.logits = {name: torch.zeros(len(options)) for name, options in space.choices.items()}
        for name, option in pinned_choices(config, space).items():
            self.logits[name] -= 1e4 * torch.tensor([o != option for o in space.choices[name]])
        learnt = [logits.requires_grad_() for logits in self.logits.values()]
        self._adam = torch.optim.Adam(learnt, config.logit_rate, (0.5, 0.999), foreach=True)
        self._temperature = config.temperature[0]
        self._blended = sorted(space.blendable) if config.sampling == "soft" else []

    def backward(
        self, batches: Sequence[Batch], rng: np.random.Generator, cast: torch.autocast, now: Moment
    ) -> Tensor:
        first, last = self.config.temperature
        self._temperature = first * (last / first) ** now.done
        if now.done >= _WARM_UP:
            loss = self._architecture_loss(batches[1], rng, cast)
            if not loss.isfinite():
                return loss.detach()
            if loss.requires_grad:
                loss.backward(inputs=list(self.logits.values()))
        with torch.no_grad():
            arch, gates = self._draw(rng)
        loss = self._loss(arch, gates, batches[0], cast)
        loss.backward()
        return loss.detach()

    def _architecture_loss(
        self, batch: Batch, rng: np.random.Generator, cast: torch.autocast
    ) -> Tensor:
        arch, gates = self._draw(rng)
        if self.config.sampling == "soft":
            learning, loss = self._blended, self._loss(arch, gates, batch, cast)
        else:
            # Straight through: one path runs, and the gradient goes through its soft sample.
            # Multiplying the path by its gate would only ask whether a louder copy is better,
            # which a trained path never is. So a gate's gradient is measured instead: the loss
            # of its path, less that of a rival drawn for the same batch.
            rival, rival_gates = self._draw(rng)
            with torch.no_grad():
                excess = self._loss(arch, {}, batch, cast) - self._loss(rival, {}, batch, cast)
            learning = list(self.logits)
            loss = excess * sum(gates[name].max() - rival_gates[name].max() for name in learning)
        for name in (name for name in learning if name in self.log_costs):
            cost = gates[name] @ gates[name].new_tensor(self.log_costs[name])
            loss = loss + self.config.cost_weight * cost
        return loss

    def _draw(self, rng: np.random.Generator) -> tuple[Arch, dict[str, Tensor]]:
        """A Gumbel-softmax sample of each choice, and the architecture of their peaks."""
        device, arch, gates = next(self.space.supernet.parameters()).device, {}, {}
        for name, options in self.space.choices.items():
            noise = torch.from_numpy(rng.random(len(options)))
            gate = gumbel_softmax(self.logits[name], self._temperature, noise)
            arch[name], gates[name] = options[int(gate.argmax())], gate.to(device)
        return arch, gates

    def _loss(
        self, arch: Arch, gates: Mapping[str, Tensor], batch: Batch, cast: torch.autocast
    ) -> Tensor:
        with cast:
            network = self.space.relax(arch, {name: gates[name] for name in self._blended})
            output = self.task.run(network, batch)
        return self.task.loss(output, batch)

    def learnt(self) -> list[Tensor]:
        return list(self.logits.values())

    def update(self) -> dict[str, float]:
        self._adam.step()
        self._adam.zero_grad()
        return {"train/temperature": self._temperature} | {
            f"choices/{name}/{option}": chance
            for name, probabilities in self.probabilities().items()
            for option, chance in zip(self.space.choices[name], probabilities, strict=True)
        }

    def probabilities(self) -> dict[str, list[float]]:
        return {name: logits.detach().softmax(0).tolist() for name, logits in self.logits.items()}

    def watched(self) -> dict[str, Arch]:
        return {"likeliest": likely_archs(self.space, self.probabilities(), 1, 0)[0]}

    def state(self) -> dict[str, Tensor]:
        logits = {f"logits.{name}": tensor for name, tensor in self.logits.items()}
        return logits | optimizer_state([self._adam])

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        for name, logits in self.logits.items():
            logits.data = tensors.pop(f"logits.{name}")
        restore_optimizer([self._adam], tensors)


def likely_archs(
    space: Space, probabilities: Table, count: int, seed: int, likeliest: bool = True
) -> list[dict[str, Option]]:
    """Up to `count` architectures that differ in effect: the likeliest, then random draws."""
    if set(probabilities) != set(space.choices):
        raise Nas3dError(f"the stored probabilities are not those of the space {space.name}")
    rng, found = np.random.default_rng(seed), dict[str, dict[str, Option]]()
    for attempt in range(20 * count):
        arch = {}
        for name, options in space.choices.items():
            noise = 0 if likeliest and not attempt else rng.gumbel(size=len(options))
            arch[name] = options[int(np.argmax(np.log(np.add(probabilities[name], 1e-30)) + noise))]
        found.setdefault(str(space.active(arch)), arch)
        if len(found) == count:
            break
    return list(found.values())
