"""Subnets of one space at one input shape and precision: counted, exported and checked."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from nas3d.artifacts.bundle import Shape, Tolerance
from nas3d.backends.parity import require_parity
from nas3d.backends.registry import (
    CPU,
    EMULATOR,
    TENSORRT,
    backend_named,
    local_target,
    open_runner,
)
from nas3d.backends.runner import Feeds, Target
from nas3d.errors import Nas3dError
from nas3d.extraction.exporter import exporter_of
from nas3d.extraction.onnx_graph import export_onnx
from nas3d.extraction.precision import to_cpu_int8, to_fp16, to_tensorrt_int8
from nas3d.extraction.workload import WorkCounter
from nas3d.space import Arch, Option, Space
from nas3d.space.binding import Traced, Tracer
from nas3d.train.task import Task

log = logging.getLogger("nas3d")


class Form(NamedTuple):
    """All that a target decides about a graph."""

    precision: str
    cpu_only: bool


def form_of(precision: str, backend: str) -> Form:
    return Form(precision, precision == "int8" and backend_named(backend).integer_kernels)


@dataclass(frozen=True)
class Exported:
    arch: Arch
    network: nn.Module
    onnx: bytes
    cost: dict[str, float]


class Subnets:
    def __init__(
        self,
        task: Task,
        space: Space,
        shape: Shape | None = None,
        precision: str = "fp32",
        data: Path | None = None,
        backend: str = TENSORRT,
    ) -> None:
        """`data` calibrates INT8, in place of the task's own. It is written for `backend`."""
        self._data, self._backend = data, backend
        self.cpu_only = form_of(precision, backend).cpu_only
        self.task, self.space, self.precision = task, space, precision
        self.exporter = exporter_of(task, space)
        self.shape = shape = shape or self.exporter.shape()
        self.inputs = self.exporter.check_inputs(shape)
        self.feeds = {name: tensor.numpy() for name, tensor in self.inputs.items()}
        self._examples = list(self.exporter.examples(shape, data)) if precision == "int8" else []
        self._counter = WorkCounter()
        self._parts: Traced = {}
        self._validated: dict[bytes, dict[str, float]] = {}
        self._costs: dict[tuple[Option, ...], dict[str, float]] = {}

    def like(self, shape: Shape | None = None, target: Target | None = None) -> Subnets:
        """The same subnets at another `shape`, or for another `target`."""
        precision = target.precision if target else self.precision
        backend = target.backend if target else self._backend
        return Subnets(self.task, self.space, shape or self.shape, precision, self._data, backend)

    def at(self, shape: Shape) -> Subnets:
        return self if shape == self.shape else self.like(shape)

    def validate(self, exported: Exported) -> dict[str, float]:
        """INT8's metrics are its graph's. The others' graphs must agree with their networks."""
        if self.precision != "int8":
            return self.task.validate(exported.network)
        return self.validate_graph(exported)

    def validate_graph(self, exported: Exported) -> dict[str, float]:
        if exported.onnx not in self._validated:
            graph = exported.onnx
            if (shape := self.exporter.validation_shape()) != self.shape:
                graph = self.like(shape).export(exported.arch, exported.network).onnx
            runner = open_runner(graph, local_target(CPU))
            self._validated[exported.onnx] = self.exporter.validate(runner)
        return self._validated[exported.onnx]

    def cost(self, arch: Arch) -> dict[str, float]:
        """`params`, `macs` and the other kinds of work."""
        if (key := tuple(arch[name] for name in self.space.choices)) not in self._costs:
            with torch.no_grad():
                network = Tracer(self.space.check(arch), self._parts)(self.space.supernet)
            self._counter.remember_calls(network)
            self._costs[key] = self._count(network)
        return self._costs[key]

    def _count(self, network: nn.Module) -> dict[str, float]:
        graph = self.exporter.graph(network, self.shape)
        work = self._counter.count(graph, self.inputs.values())
        return work | {"params": sum(p.numel() for p in graph.parameters())}

    def export(self, arch: Arch, network: nn.Module | None = None) -> Exported:
        """`network`, or else the supernet's `arch`, calibrated."""
        network = self.task.subnet(self.space, arch) if network is None else network
        return Exported(arch, network, self._graph(network, self._examples), self._count(network))

    def probe(self, arch: Arch) -> bytes:
        """A graph that is only good for timing: it is hardly calibrated."""
        batch = next(iter(self.task.calibration_batches()))
        few = [{name: tensor[:2] if tensor.ndim else tensor for name, tensor in batch.items()}]
        return self._graph(self.task.subnet(self.space, arch, few), [self.feeds])

    def _float32(self, network: nn.Module) -> bytes:
        graph = self.exporter.graph(network.cpu(), self.shape)
        return export_onnx(graph, self.inputs, self.exporter.outputs)

    def _graph(self, network: nn.Module, examples: Iterable[Feeds]) -> bytes:
        model = self._float32(network)
        if self.precision == "int8":
            return (to_cpu_int8 if self.cpu_only else to_tensorrt_int8)(model, examples)
        return to_fp16(model) if self.precision == "fp16" else model

    def checked(
        self, exported: Exported, target: Target | None
    ) -> tuple[dict[str, np.ndarray], dict[str, Tolerance]]:
        """PyTorch's outputs on the check inputs, and how near to them any backend must come.

        The graph is held to that here, on a CPU and on `target`.
        """
        exporter, precision = self.exporter, self.precision
        with torch.no_grad():
            outputs = exporter.graph(exported.network, self.shape)(*self.inputs.values())
        expected = {name: x.numpy() for name, x in zip(exporter.outputs, outputs, strict=True)}
        # GPUs multiply float32 with the 10 bits of FP16, as TF32.
        anywhere = exporter.tolerances(expected, "fp16" if precision == "fp32" else precision)
        # ONNX Runtime on a CPU widens FP16 again, which would hide an overflow.
        emulated = precision == "fp16" and self._emulates(exported.network, expected)
        reference = local_target(EMULATOR if emulated else CPU, 1, precision)
        checks = {target: anywhere, reference: exporter.tolerances(expected, precision)}
        for where, tolerances in checks.items():
            if where is not None:
                found = open_runner(exported.onnx, where)(self.feeds)
                subject = f"the {precision.upper()} graph on {where.backend}"
                require_parity(found, expected, tolerances, subject)
        return expected, anywhere

    def _emulates(self, network: nn.Module, expected: Feeds) -> bool:
        """Whether the emulator gets this graph right in float32. If not, it cannot judge FP16."""
        try:
            found = open_runner(self._float32(network), local_target(EMULATOR))(self.feeds)
            require_parity(found, expected, self.exporter.tolerances(expected, "fp16"), "it")
        except Nas3dError:
            log.warning("FP16 is not emulated for this graph, so only its device can check it")
            return False
        return True
