"""Subnets of one space at one input shape and precision: counted, exported and checked."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from nas3d.cost.workload import WorkCounter
from nas3d.export.onnx_graph import export_onnx
from nas3d.export.precision import to_fp16, to_int8
from nas3d.runtime.backends import CPU, EMULATOR, local_target, open_runner
from nas3d.runtime.parity import Tolerance, require_parity
from nas3d.runtime.runner import Feeds, Target
from nas3d.space import Arch, Option, Space
from nas3d.tasks.task import Task


@dataclass(frozen=True)
class Exported:
    arch: Arch
    network: nn.Module
    onnx: bytes


class Subnets:
    def __init__(
        self,
        task: Task,
        space: Space,
        shape: dict[str, Any],
        precision: str = "fp32",
        data: Path | None = None,
    ) -> None:
        """`data` calibrates INT8, in place of the task's own."""
        self.task, self.space, self.shape, self.precision = task, space, shape, precision
        self.inputs = task.check_inputs(shape)
        self.feeds = {name: tensor.numpy() for name, tensor in self.inputs.items()}
        self._examples = list(task.examples(shape, data)) if precision == "int8" else []
        self._counter = WorkCounter()
        self._costs: dict[tuple[Option, ...], dict[str, float]] = {}

    def cost(self, arch: Arch) -> dict[str, float]:
        """`params`, `macs` and the other kinds of work."""
        if (key := tuple(arch[name] for name in self.space.choices)) not in self._costs:
            with torch.no_grad():
                graph = self.task.graph(self.space.bind(arch), self.shape)
            work = self._counter.count(graph, self.inputs.values())
            self._costs[key] = work | {"params": sum(p.numel() for p in graph.parameters())}
        return self._costs[key]

    def export(self, arch: Arch, network: nn.Module | None = None) -> Exported:
        """`network`, or else the supernet's `arch`, calibrated."""
        network = self.task.subnet(self.space, arch) if network is None else network
        return Exported(arch, network, self._graph(network, self._examples))

    def probe(self, arch: Arch) -> bytes:
        """A graph that is only good for timing: it is hardly calibrated."""
        batch = next(iter(self.task.calibration_batches()))
        brief = [{name: tensor[:2] if tensor.ndim else tensor for name, tensor in batch.items()}]
        return self._graph(self.task.subnet(self.space, arch, brief), [self.feeds])

    def _graph(self, network: nn.Module, examples: Iterable[Feeds]) -> bytes:
        graph = self.task.graph(network.cpu(), self.shape)
        model = export_onnx(graph, self.inputs, self.task.outputs)
        if self.precision == "int8":
            return to_int8(model, examples)
        return to_fp16(model) if self.precision == "fp16" else model

    def checked(
        self, exported: Exported, target: Target | None
    ) -> tuple[dict[str, np.ndarray], dict[str, Tolerance]]:
        """PyTorch's outputs on the check inputs, and how near to them any backend must come.

        The graph is held to that here, on a CPU and on `target`.
        """
        task, precision = self.task, self.precision
        with torch.no_grad():
            outputs = task.graph(exported.network, self.shape)(*self.inputs.values())
        expected = {
            name: output.numpy() for name, output in zip(task.outputs, outputs, strict=True)
        }
        # GPUs multiply float32 with the 10 bits of FP16, as TF32.
        anywhere = task.tolerances(expected, "fp16" if precision == "fp32" else precision)
        # ONNX Runtime on a CPU widens FP16 again, which would hide an overflow.
        reference = local_target(EMULATOR if precision == "fp16" else CPU, 1, precision)
        checks = {target: anywhere, reference: task.tolerances(expected, precision)}
        for where, tolerances in checks.items():
            if where is not None:
                found = open_runner(exported.onnx, where)(self.feeds)
                subject = f"the {precision.upper()} graph on {where.backend}"
                require_parity(found, expected, tolerances, subject)
        return expected, anywhere
