"""Subnets of one space at one input shape: counted, exported and timed."""

from __future__ import annotations

import operator
import time
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import nn

from nas3d.artifacts.profile import Probe, cached_probes
from nas3d.artifacts.progress import progress
from nas3d.cost.latency import LatencyModel
from nas3d.cost.workload import KINDS, WorkCounter
from nas3d.errors import Nas3dError
from nas3d.export.onnx_graph import export_onnx
from nas3d.runtime.runner import OnnxRunner, Runner, Target
from nas3d.runtime.timing import Timing, measure
from nas3d.space import Arch, Option, Space
from nas3d.tasks.task import Task

PROBES = 36
_LEAST_PROBES = 12
_PROBING_SECONDS = 90.0


@dataclass(frozen=True)
class Exported:
    arch: Arch
    network: nn.Module
    onnx: bytes
    timing: Timing


class Subnets:
    def __init__(self, task: Task, space: Space, shape: dict[str, Any], target: Target) -> None:
        self.task, self.space, self.shape, self.target = task, space, shape, target
        self.inputs = task.check_inputs(shape)
        self.feeds = {name: tensor.numpy() for name, tensor in self.inputs.items()}
        self._counter = WorkCounter()
        self._costs: dict[tuple[Option, ...], dict[str, float]] = {}

    def cost(self, arch: Arch) -> dict[str, float]:
        """`params`, `macs` and the other kinds of work."""
        if (key := tuple(arch.values())) not in self._costs:
            with torch.no_grad():
                graph = self.task.graph(self.space.bind(arch), self.shape)
            work = self._counter.count(graph, self.inputs.values())
            self._costs[key] = work | {"params": sum(p.numel() for p in graph.parameters())}
        return self._costs[key]

    def export(self, arch: Arch, network: nn.Module | None = None, **timing: Any) -> Exported:
        """Export and time `network`, or else the supernet's `arch`, calibrated."""
        task = self.task
        network = task.subnet(self.space, arch) if network is None else network
        model = export_onnx(task.graph(network, self.shape), self.inputs, task.outputs)
        return Exported(arch, network, model, measure(self._runner(model), self.feeds, **timing))

    def checked_outputs(self, exported: Exported) -> dict[str, np.ndarray]:
        """PyTorch's outputs on the check inputs, if the graph gives the same."""
        task = self.task
        with torch.no_grad():
            outputs = task.graph(exported.network, self.shape)(*self.inputs.values())
        expected = [output.numpy() for output in outputs]
        apart = task.disagreement(self._runner(exported.onnx)(self.feeds), expected)
        if not apart <= 1:
            raise Nas3dError(
                f"on {self.target.backend}, the exported graph differs from PyTorch by {apart:.3g} "
                "times the tolerance, so it was not written"
            )
        return dict(zip(task.outputs, expected, strict=True))

    def latency_model(self) -> LatencyModel:
        """Fitted once for this device. Prices of work carry over to any input shape."""
        shape = self.task.shape()
        setting = {"space": self.space.identity, "shape": shape, "kinds": KINDS}
        setting |= asdict(self.target) | {"onnxruntime": onnxruntime.__version__}
        return LatencyModel(
            cached_probes(
                setting, lambda: Subnets(self.task, self.space, shape, self.target).probe()
            )
        )

    def probe(self) -> list[Probe]:
        """Time subnets of all sizes; on a slow device, fewer of them."""
        space, brief = self.space, [next(iter(self.task.calibration_batches()))]
        rng, deadline = np.random.default_rng(0), time.monotonic() + _PROBING_SECONDS
        probes: list[Probe] = []
        with progress("timing this device, once", PROBES) as bar:
            for index in range(PROBES):
                arch = space.sample(rng, 0.9 * rng.random() if index % 2 else None)
                network = self.task.subnet(space, arch, brief)
                median_ms = self.export(arch, network, runs=5).timing.median_ms
                probes.append({"work": self.cost(arch), "median_ms": median_ms})
                bar.update()
                if len(probes) >= _LEAST_PROBES and time.monotonic() > deadline:
                    break
        return probes

    def log_costs(self, kind: str) -> dict[str, list[float]]:
        """What each option adds to the log of `macs`, `params` or `latency`, on average."""
        rng, choices = np.random.default_rng(0), self.space.choices
        price = self.latency_model() if kind == "latency" else operator.itemgetter(kind)
        options = [(name, option) for name in choices for option in choices[name]]
        archs = [self.space.sample(rng) for _ in range(4 * len(options))]
        picked = np.array([[arch[name] == option for name, option in options] for arch in archs])
        costs = np.log([price(self.cost(arch)) for arch in archs])
        effects = iter(np.linalg.lstsq(picked, costs - costs.mean(), rcond=None)[0].tolist())
        return {name: [next(effects) for _ in choices[name]] for name in choices}

    def _runner(self, model: bytes) -> Runner:
        return OnnxRunner(model, self.target)
