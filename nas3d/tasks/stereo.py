"""The stereo task: rectified views in, the left view's disparity out."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from nas3d.runtime.stereo_metrics import disparity_errors
from nas3d.search_spaces.stereo_ops import Estimate
from nas3d.tasks.stereo_data import StereoData, StereoOptions, check_batch
from nas3d.tasks.stereo_loss import stereo_loss
from nas3d.tasks.task import Batch, Samples, Task


class StereoTask(Task):
    name = "stereo"
    objective = "bad2"
    outputs = ("disparity", "confidence")
    Options = StereoOptions

    @cached_property
    def _data(self) -> StereoData:
        return StereoData(self.options, self.seed, self.data)

    def training_batch(self, step: int) -> Batch:
        return self._data.training_batch(step)

    def samples(self) -> Samples:
        calibration = [self.training_batch(i) for i in range(self.options.calibration_batches)]
        return Samples(calibration, self._data.validation_batches())

    def files_seen(self) -> list[Path]:
        return [pair.left for pair in self._data.training + self._data.held_out]

    def has_labels(self, batch: Batch) -> bool:
        return bool(batch["disparity"].isfinite().any())

    def run(self, network: nn.Module, batch: Batch) -> Estimate:
        return Estimate(*network(*_views(batch).values(), int(batch["max_disparity"])))

    def loss(self, output: Any, batch: Batch, teacher: Any = None, distill: float = 0) -> Tensor:
        return stereo_loss(output, batch["disparity"], teacher, distill)

    def figures(self, outputs: Iterable[tuple[Any, Batch]]) -> dict[str, float]:
        rows = [
            disparity_errors(estimate.disparity.cpu().numpy(), batch["disparity"].cpu().numpy())
            for estimate, batch in outputs
        ]
        return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}

    def graph(self, network: nn.Module, shape: dict[str, Any]) -> nn.Module:
        return _Deployed(network, shape["max_disparity"]).eval()

    def check_inputs(self, shape: dict[str, Any]) -> dict[str, Tensor]:
        views = _views(check_batch(shape["size"], shape["max_disparity"]))
        return {name: view.contiguous() for name, view in views.items()}

    def probe_shape(self) -> dict[str, Any]:
        return {"size": [384, 768], "max_disparity": 192}

    def disagreement(self, found: list[np.ndarray], expected: list[np.ndarray]) -> float:
        # Rounding can tip a tie between two distant levels, so a few pixels may differ widely.
        pairs = zip(found, expected, strict=True)
        return float(np.max([np.quantile(np.abs(a - b), 0.99) for a, b in pairs])) / 0.01


def _views(batch: Batch) -> dict[str, Tensor]:
    """(B, 3, H, W) floats, channels last in memory."""
    return {name: batch[name].permute(0, 3, 1, 2).float() for name in ("left", "right")}


class _Deployed(nn.Module):
    def __init__(self, network: nn.Module, max_disparity: int) -> None:
        super().__init__()
        self.network, self.max_disparity = network, max_disparity

    def forward(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        disparity, confidence, *_ = self.network(left, right, self.max_disparity)
        return disparity.clamp(0, self.max_disparity), confidence
