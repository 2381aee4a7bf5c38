"""The ends of a CT graph, and what its bundle needs to read them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nas3d.amounts import spread
from nas3d.artifacts.bundle import Shape, Tolerance
from nas3d.backends.runner import Feeds, Runner
from nas3d.ct.calibration import Calibration
from nas3d.ct.cam.geometry import Geometry
from nas3d.ct.cam.occlusion import check_maps
from nas3d.ct.cam.tracing import GeometryTracer
from nas3d.ct.cohort.sources import list_scans
from nas3d.ct.heads import Head, output_names
from nas3d.ct.likeness import ranges_of
from nas3d.ct.model import network_input
from nas3d.ct.task import CtTask, mean_metrics
from nas3d.errors import Nas3dError
from nas3d.extraction.exporter import Exporter, Size

_INT8_SCANS = 32
_CHECKED_SCANS = 8
_TOLERANCES = {"fp32": (1.0, 1e-3), "fp16": (1.0, 0.02), "int8": (0.95, 0.25)}


class CtExporter(Exporter[CtTask]):
    @property
    def outputs(self) -> list[str]:
        return [
            name for number in range(len(self.task.findings())) for name in output_names(number)
        ]

    def shape(self, size: Size = None, max_disparity: int | None = None) -> Shape:
        if size is not None or max_disparity is not None:
            raise Nas3dError("a CT model's size is fixed in its search, by the key 'volume'")
        steps = self.task.cohort.preprocessing
        return cast(Shape, asdict(steps) | {"series": list(steps.series)})

    def description(self, network: nn.Module) -> Mapping[str, object]:
        task, (volume,) = self.task, self.check_inputs(self.shape()).values()
        with torch.no_grad(), GeometryTracer(volume) as tracer:
            maps = network(volume)[1]
        calibration = task.calibration(*task.logits(network, "val"))
        geometry = tracer.geometry(maps, task.mirrored)
        head = self._head(task, calibration, geometry, self.graph(network, self.shape()))
        return self._of_cohort(f"{len(task.scans.within('val'))} validation scans") | head

    def _of_cohort(self, validated_on: str) -> dict[str, object]:
        traits = [scan["traits"] for scan in self.task.used_scans() if "traits" in scan]
        return {
            "validated_on": validated_on,
            "synthetic": self.task.cohort.synthetic,
            "mirrored": self.task.mirrored,
            "traits": ranges_of(traits) if traits else {},
        }

    def _head(
        self, task: CtTask, calibration: Calibration, geometry: Geometry, network: nn.Module
    ) -> dict[str, object]:
        """What the manifest says of `task`'s label, for which `network` gives logits and maps."""
        cohort, data, names = task.cohort, task.scans, output_names(0)
        head = Head(cohort.classes, cohort.positive, calibration, geometry, *names, ())

        @torch.no_grad()
        def graph(feeds: Feeds) -> Feeds:
            outputs = network(torch.from_numpy(feeds["volume"]))
            return {name: output.numpy() for name, output in zip(names, outputs, strict=True)}

        scans = [n for n in data.within("val") if data.labels[n] or not cohort.has_healthy_class]
        checked = spread(scans, _CHECKED_SCANS // min(len(task.findings()), 4))
        return {
            "classes": cohort.classes,
            "positive": cohort.positive,
            "calibration": asdict(calibration),
            "operating_point": task.options.operating_point,
            "voxel": np.round(cohort.preprocessing.voxel, 2).tolist(),
            "map_geometry": asdict(geometry),
            "map_check": check_maps(
                graph, head, ((data.volume(n), data.labels[n]) for n in checked)
            ),
        }

    def validate(self, runner: Runner) -> dict[str, float]:
        each = []
        for number, task in enumerate(self.task.findings()):
            scans, name = task.scans.within("val"), output_names(number)[0]
            logits = [runner({"volume": task.scans.volume(n)[None, None]})[name][0] for n in scans]
            each.append(task.metrics_of(scans, np.array(logits, float)))
        return mean_metrics(each)

    def graph(self, network: nn.Module, shape: Shape) -> nn.Module:
        return self.task.deployed(network)

    def check_inputs(self, shape: Shape) -> dict[str, Tensor]:
        blobs = torch.from_numpy(np.random.default_rng(0).random((1, 1, 6, 6, 6), np.float32))
        return {"volume": F.interpolate(blobs**3, shape["size"], mode="trilinear")}

    def examples(self, shape: Shape, data: Path | None) -> Iterable[Feeds]:
        if data is None:
            scans = spread(self.task.scans.training.tolist(), _INT8_SCANS)
            volumes = [self.task.scans.volume(scan)[None, None] for scan in scans]
        else:
            steps = self.task.cohort.preprocessing
            sources = [entry.source for entry in list_scans(data, None).entries]
            volumes = [network_input(steps, source)[2] for source in spread(sources, _INT8_SCANS)]
        return [{"volume": volume} for volume in volumes]

    def tolerances(self, expected: Feeds, precision: str) -> dict[str, Tolerance]:
        share, relative = _TOLERANCES[precision]
        return {
            name: Tolerance(share=share, limit=relative * float(1 + np.abs(values).max()), unit="")
            for name, values in expected.items()
        }
