"""The ends of a CT graph, and what its bundle needs to read them."""

from __future__ import annotations

import itertools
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
from nas3d.ct.cam.tracing import GeometryTracer
from nas3d.ct.cohort.sources import list_scans
from nas3d.ct.likeness import ranges_of
from nas3d.ct.model import network_input
from nas3d.ct.task import CtTask
from nas3d.errors import Nas3dError
from nas3d.extraction.exporter import Exporter, Size
from nas3d.search_spaces.ct_ops import Evidence
from nas3d.train.task import Batch

_INT8_SCANS = 32
_TOLERANCES = {"fp32": (1.0, 1e-3), "fp16": (1.0, 0.02), "int8": (0.95, 0.25)}


class CtExporter(Exporter[CtTask]):
    outputs = ("logits", "cam")

    def shape(self, size: Size = None, max_disparity: int | None = None) -> Shape:
        if size is not None or max_disparity is not None:
            raise Nas3dError("a CT model's size is fixed in its search, by the key 'volume'")
        steps = self.task.cohort.preprocessing
        return cast(Shape, asdict(steps) | {"series": list(steps.series)})

    def description(self, network: nn.Module) -> Mapping[str, object]:
        cohort, (volume,) = self.task.cohort, self.check_inputs(self.shape()).values()
        with torch.no_grad(), GeometryTracer(volume) as tracer:
            maps = network(volume)[1]
        traits = [s["traits"] for s in cohort.scans if s["split"] != "test" and "traits" in s]
        return {
            "validated_on": f"{sum(s['split'] == 'val' for s in cohort.scans)} validation scans",
            "classes": cohort.classes,
            "positive": cohort.positive,
            "synthetic": cohort.synthetic,
            "mirrored": self.task.mirrored,
            "calibration": asdict(self.task.calibration(network)),
            "map_geometry": asdict(tracer.geometry(maps, self.task.mirrored)),
            "traits": ranges_of(traits) if traits else {},
        }

    def validate(self, runner: Runner) -> dict[str, float]:
        def evidence(batch: Batch) -> Evidence:
            found = [runner({"volume": volume[None].numpy()}) for volume in batch["volume"]]
            logits, maps = (np.concatenate([each[name] for each in found]) for name in self.outputs)
            return Evidence(torch.from_numpy(logits), torch.from_numpy(maps))

        return self.task.metrics((evidence(b), b) for b in self.task.validation_batches())

    def graph(self, network: nn.Module, shape: Shape) -> nn.Module:
        return self.task.deployed(network)

    def check_inputs(self, shape: Shape) -> dict[str, Tensor]:
        blobs = torch.from_numpy(np.random.default_rng(0).random((1, 1, 6, 6, 6), np.float32))
        return {"volume": F.interpolate(blobs**3, shape["size"], mode="trilinear")}

    def examples(self, shape: Shape, data: Path | None) -> Iterable[Feeds]:
        if data is None:
            batches = itertools.islice(self.task.batches("train"), 4)
            volumes = [volume.numpy()[None] for batch in batches for volume in batch["volume"]]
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
