"""A supernet and the set of architectures that it holds."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from nas3d.errors import Nas3dError
from nas3d.space.binding import Binding, Layer, Traced, Tracer
from nas3d.space.layers import without_choices
from nas3d.space.relaxation import Relaxation
from nas3d.space.values import Arch, Option, choices_in

BatchT = TypeVar("BatchT")


class Space:
    """Wraps a module built from elastic layers. An architecture is a dict: choice name → option."""

    def __init__(self, supernet: nn.Module, name: str | None = None) -> None:
        self.supernet = supernet
        self.name = name or type(supernet).__name__
        self.choices: dict[str, tuple[Option, ...]] = {}
        self._traced: Traced = {}
        rigid: set[str] = set()
        for module in supernet.modules():
            soft = module.blends if isinstance(module, Layer) else ()
            held = [item for name, item in vars(module).items() if name not in soft]
            rigid.update(choice.name for choice in choices_in(held))
            for choice in choices_in(list(vars(module).values())):
                known = self.choices.setdefault(choice.name, choice.options)
                if known != choice.options:
                    raise Nas3dError(
                        f"choice '{choice.name}' is declared as {known} and as {choice.options}"
                    )
            if isinstance(module, _BatchNorm):
                module.track_running_stats = False
                module.running_mean = module.running_var = module.num_batches_tracked = None
        self.blendable = set(self.choices) - rigid
        """The choices whose options can all run at once. The others are always sampled."""

    @property
    def fingerprint(self) -> str:
        """Changes with the choices, and with the names and shapes of the weights."""
        shapes = {name: tensor.shape for name, tensor in self.supernet.state_dict().items()}
        text = json.dumps([self.choices, shapes], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @property
    def identity(self) -> dict[str, str]:
        """What stored files record of their space."""
        return {"name": self.name, "fingerprint": self.fingerprint}

    def releases(self) -> Iterator[Space]:
        """This space, and then each earlier form of it, on the same weights.

        A supernet's `grown` has, for each release, the names of the `OneOf`s that it added. The
        first option of each has no weights, and gives the network of the release before.
        """
        yield self
        if grown := getattr(self.supernet, "grown", ()):
            earlier = without_choices(self.supernet, grown[-1])
            vars(earlier)["grown"] = grown[:-1]
            yield from Space(earlier, self.name).releases()

    def as_stored(self, stored: Mapping[str, Any], source: object) -> Space:
        """The release of this space whose `identity` the file `source` has `stored`."""
        for release in self.releases():
            if release.fingerprint == stored.get("fingerprint"):
                return release
        raise Nas3dError(
            f"{source} belongs to another space: {stored.get('name')} {stored.get('fingerprint')}, "
            f"not {self.name} {self.fingerprint}"
        )

    def upgraded(self, arch: Arch, stored: Mapping[str, Any], source: object) -> dict[str, Option]:
        """The architecture here that is the same network as `arch` of the release `stored`."""
        release = self.as_stored(stored, source)
        try:
            return self.smallest() | release.check(arch)
        except Nas3dError as error:
            raise Nas3dError(f"{source}: {error}") from error

    def smallest(self) -> dict[str, Option]:
        return {name: options[0] for name, options in self.choices.items()}

    def largest(self) -> dict[str, Option]:
        return {name: options[-1] for name, options in self.choices.items()}

    def sample(self, rng: np.random.Generator, size: float | None = None) -> dict[str, Option]:
        """A uniform draw, or with `size` from 0 to 1, one that leans that far to the largest."""
        arch = {}
        for name, options in self.choices.items():
            count = len(options)
            arch[name] = options[
                rng.integers(count) if size is None else rng.binomial(count - 1, size)
            ]
        return arch

    def check(self, arch: Arch) -> dict[str, Option]:
        """`arch` in the space's own order and types, or an error naming the field that is wrong."""
        for name, value in arch.items():
            if name not in self.choices:
                known = ", ".join(self.choices)
                raise Nas3dError(f"space {self.name} has no choice '{name}'; it has {known}")
            if value not in self.choices[name]:
                allowed = ", ".join(map(str, self.choices[name]))
                raise Nas3dError(f"'{name}' is {value!r}; allowed values are {allowed}")
        if missing := [name for name in self.choices if name not in arch]:
            raise Nas3dError(f"the architecture does not set {', '.join(missing)}")
        return {name: opts[opts.index(arch[name])] for name, opts in self.choices.items()}

    def bind(self, arch: Arch) -> nn.Module:
        """The path `arch` through the supernet: shared weights, and each batch's own statistics."""
        return Binding(self.check(arch))(self.supernet)

    def relax(self, arch: Arch, gates: Mapping[str, Tensor]) -> nn.Module:
        """As `bind`, but `blendable` choices in `gates` run all their options, so weighted."""
        widest = {name: self.choices[name][-1] for name in gates}
        return Relaxation(self.check(arch) | widest, gates)(self.supernet)

    def active(self, arch: Arch) -> dict[str, Option]:
        """`arch` without the choices that have no effect, such as a skipped block's kernel."""
        binding = Tracer(self.check(arch), self._traced)
        with torch.no_grad():
            binding(self.supernet)
        return {name: binding.used[name] for name in self.choices if name in binding.used}

    @torch.no_grad()
    def extract(
        self, arch: Arch, batches: Iterable[BatchT], run: Callable[[nn.Module, BatchT], Any]
    ) -> nn.Module:
        """A standalone copy of `arch` in eval mode, calibrated by `run(network, batch)`."""
        network = self._standalone(arch)
        _calibrate(network, batches, run)
        for module in network.modules():
            if callable(finish := getattr(module, "after_calibration", None)):
                finish()
        return network

    def restore(self, arch: Arch, state: Mapping[str, Tensor]) -> nn.Module:
        """The extracted network whose `state_dict` is `state`."""
        network = self._standalone(arch)
        for norm in network.modules():
            if isinstance(norm, _BatchNorm):
                norm.track_running_stats, norm.num_batches_tracked = True, torch.tensor(0)
                norm.running_mean, norm.running_var = map(torch.empty, [norm.num_features] * 2)
        network.load_state_dict(state)
        return network.cpu()

    @torch.no_grad()
    def _standalone(self, arch: Arch) -> nn.Module:
        network = self.bind(arch).eval()
        for module in network.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(weight.detach().clone().contiguous()))
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.clone())
        return network


def _calibrate(
    network: nn.Module, batches: Iterable[BatchT], run: Callable[[nn.Module, BatchT], Any]
) -> None:
    """Give every norm the mean of the batch statistics that it normalises with in training."""
    seen: dict[_BatchNorm, list[Tensor]] = {}

    def start(norm: _BatchNorm, inputs: tuple[Tensor]) -> None:
        norm.running_mean, norm.running_var = torch.zeros(
            2, norm.num_features, device=inputs[0].device
        )

    def record(norm: _BatchNorm, inputs: tuple[Tensor], _: Tensor) -> None:
        assert norm.running_mean is not None and norm.running_var is not None
        biased = 1 - norm.num_features / inputs[0].numel()
        seen.setdefault(norm, []).append(
            torch.stack([norm.running_mean, norm.running_var * biased])
        )

    norms = [module for module in network.modules() if isinstance(module, _BatchNorm)]
    hooks = []
    for norm in norms:
        norm.train()
        norm.track_running_stats, norm.momentum = True, 1.0
        hooks += [norm.register_forward_pre_hook(start), norm.register_forward_hook(record)]
    for batch in batches:
        run(network, batch)
    if norms and not seen:
        raise Nas3dError("a subnet needs at least one batch to calibrate its norms")
    for hook in hooks:
        hook.remove()
    for norm, statistics in seen.items():
        norm.running_mean, norm.running_var = (s.clone() for s in torch.stack(statistics).mean(0))
        norm.num_batches_tracked = torch.tensor(len(statistics))
        norm.momentum = 0.1
    network.eval()
