"""The device that a budget is for: this machine, or one known only by its profile."""

from __future__ import annotations

import operator
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from nas3d.artifacts.bundle import Conditions, Shape, TargetRecord
from nas3d.artifacts.cache import cache_file, keep
from nas3d.artifacts.profile import Probe, Profile
from nas3d.artifacts.progress import progress
from nas3d.backends.profiling import time_probe
from nas3d.backends.registry import backend_named, conditions, open_runner
from nas3d.backends.runner import Target
from nas3d.backends.timing import Timing, measure
from nas3d.errors import Nas3dError
from nas3d.extraction.latency import LatencyModel, Work
from nas3d.extraction.subnets import Exported, Subnets
from nas3d.extraction.workload import CONVOLUTION_KINDS
from nas3d.space import Option, Space

PROBES = 40
_LEAST_PROBES = 14
_PROBING_SECONDS = 20.0
_PROBE_SECONDS = 0.3
_LEAST_SHARE = 0.25  # of its time, that a convolution keeps on a rival


def probe_archs(space: Space) -> Iterator[dict[str, Option]]:
    """The smallest subnet, then some of all sizes."""
    rng = np.random.default_rng(0)
    yield space.smallest()
    for index in range(1, PROBES):
        yield space.sample(rng, 0.9 * rng.random() if index % 2 else None)


class Device(ABC):
    subnets: Subnets
    target: Target
    conditions: Conditions

    @property
    def is_profiled(self) -> bool:
        """Whether `latency` is at hand, without timing probes."""
        return True

    @property
    @abstractmethod
    def latency(self) -> Callable[[Work], float]:
        """Predicts the median, in milliseconds."""

    @abstractmethod
    def time(self, exported: Exported) -> Timing: ...

    def log_costs(self, kind: str) -> dict[str, list[float]]:
        """What each option adds to the log of `macs`, `params` or `latency`, on average."""
        rng, space = np.random.default_rng(0), self.subnets.space
        price = self.latency if kind == "latency" else operator.itemgetter(kind)
        options = [(name, option) for name in space.choices for option in space.choices[name]]
        archs = [space.sample(rng) for _ in range(4 * len(options))]
        picked = np.array([[arch[name] == option for name, option in options] for arch in archs])
        costs = np.log([price(self.subnets.cost(arch)) for arch in archs])
        effects = iter(np.linalg.lstsq(picked, costs - costs.mean(), rcond=None)[0].tolist())
        return {name: [next(effects) for _ in space.choices[name]] for name in space.choices}


class ThisMachine(Device):
    def __init__(self, subnets: Subnets, target: Target) -> None:
        self.subnets, self.target, self.conditions = subnets, target, conditions(target)

    def time(self, exported: Exported) -> Timing:
        return measure(open_runner(exported.onnx, self.target), self.subnets.feeds)

    @cached_property
    def _setting(self) -> tuple[dict[str, str], Shape, TargetRecord, Conditions]:
        shape = self.subnets.exporter.shape()
        return self.subnets.space.identity, shape, self.target.record(), self.conditions

    @cached_property
    def _profile_file(self) -> Path:
        return cache_file("profile", {"setting": self._setting}, ".json")

    @property
    def is_profiled(self) -> bool:
        return self._profile_file.exists()

    @cached_property
    def latency(self) -> LatencyModel:
        """Profiled once, at the task's usual shape. Prices of work carry over to any other."""
        subnets, path = self.subnets.at(self._setting[1]), self._profile_file
        try:
            profile = Profile.load(path)
        except (OSError, Nas3dError):
            profile = Profile(*self._setting, self._probe(subnets))
            keep(path, profile.to_bytes())
        return _fitted(subnets, profile)

    def _probe(self, subnets: Subnets) -> list[Probe]:
        """A slow device times only the cheapest probes, whose prices serve the large ones too."""
        probes: list[Probe] = []
        archs = sorted(probe_archs(subnets.space), key=lambda arch: subnets.cost(arch)["macs"])
        deadline = time.monotonic() + _PROBING_SECONDS
        with progress("timing this device, once", PROBES) as bar:
            for arch in archs:
                known = (probe for probe in probes if probe["arch"] == arch)  # in a small space
                probes.append(
                    next(known, None)
                    or time_probe(
                        arch, subnets.probe(arch), self.target, subnets.feeds, _PROBE_SECONDS
                    )
                )
                bar.update()
                if len(probes) >= _LEAST_PROBES and time.monotonic() > deadline:
                    break
        return probes


class Rival(Device):
    """This machine on another backend or in another precision.

    It takes `ratio` times as long as `base` over that `work`. What it saves is put down to the
    convolutions, as far as they can account for it.
    """

    def __init__(
        self, base: Device, target: Target, ratio: float = 1.0, work: Work | None = None
    ) -> None:
        self.subnets, self.target = base.subnets.like(target=target), target
        self.conditions, self._base, self.ratio, self._work = conditions(target), base, ratio, work

    @property
    def is_profiled(self) -> bool:
        return self._base.is_profiled

    @property
    def latency(self) -> Callable[[Work], float]:
        base, known = self._base.latency, self._work
        if known is None:
            return base

        def with_convolutions_at(share: float, work: Work) -> float:
            return base({k: x * (share if k in CONVOLUTION_KINDS else 1) for k, x in work.items()})

        wanted, rest = self.ratio * base(known), with_convolutions_at(0, known)
        share = float(np.clip((wanted - rest) / max(base(known) - rest, 1e-9), _LEAST_SHARE, 1))
        scale = wanted / with_convolutions_at(share, known)
        return lambda work: scale * with_convolutions_at(share, work)

    def time(self, exported: Exported) -> Timing:
        return measure(open_runner(exported.onnx, self.target), self.subnets.feeds)


class Elsewhere(Device):
    def __init__(self, subnets: Subnets, profile: Profile, source: Path) -> None:
        probes = [
            probe | {"arch": subnets.space.upgraded(probe["arch"], profile.space, source)}
            for probe in profile.probes
        ]
        if (timed := profile.target["precision"]) != subnets.precision:
            raise Nas3dError(
                f"{source} was timed with precision {timed}, not {subnets.precision}: "
                "make new probes for that, and profile them"
            )
        self.subnets, self._profile = subnets, replace(profile, probes=probes)
        self.target, self.conditions = Target(**profile.target), profile.conditions

    @cached_property
    def latency(self) -> LatencyModel:
        """Prices of work carry over from the profile's shape to any other."""
        return _fitted(self.subnets.at(self._profile.shape), self._profile)

    def time(self, exported: Exported) -> Timing:
        operators = {node.op_type for node in onnx.load_from_string(exported.onnx).graph.node}
        backend_named(self.target.backend).require_operators(operators, self.conditions["versions"])
        return self.latency.timing(exported.cost)


def _fitted(subnets: Subnets, profile: Profile) -> LatencyModel:
    return LatencyModel([subnets.cost(probe["arch"]) for probe in profile.probes], profile.probes)
