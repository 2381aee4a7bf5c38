"""The ends of a stereo graph."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from nas3d.amounts import spread
from nas3d.artifacts.bundle import Shape, Tolerance
from nas3d.backends.runner import Feeds, Runner
from nas3d.errors import Nas3dError
from nas3d.extraction.exporter import Exporter, Size
from nas3d.search_spaces.stereo_ops import Estimate
from nas3d.stereo.data import check_batch
from nas3d.stereo.datasets.layouts import find_pairs
from nas3d.stereo.model import VIEWS, fill
from nas3d.stereo.sight import sighted
from nas3d.stereo.task import StereoTask
from nas3d.train.task import Batch

USUAL_SIZE = (384, 768)
MAX_SIDE = 4096
MAX_DISPARITY = 1024
_INT8_PAIRS = 8
_TOLERANCES = {"fp32": (0.99, 0.01), "fp16": (0.95, 0.25), "int8": (0.8, 1.0)}


class StereoExporter(Exporter[StereoTask]):
    outputs = ("disparity", "confidence")

    def graph(self, network: nn.Module, shape: Shape) -> nn.Module:
        if shape["max_disparity"] > (reach := getattr(network, "reach", math.inf)):
            raise Nas3dError(f"this space matches up to {reach} px: lower --max-disparity")
        return _Deployed(network, shape["max_disparity"]).eval()

    def check_inputs(self, shape: Shape) -> dict[str, Tensor]:
        batch = check_batch(shape["size"], shape["max_disparity"])
        return {name: batch[name] for name in VIEWS}

    def shape(self, size: Size = None, max_disparity: int | None = None) -> Shape:
        text = size if isinstance(size, str) else "x".join(map(str, size or USUAL_SIZE))
        match = re.fullmatch(r"\s*(\d{1,9})\s*[x*,]\s*(\d{1,9})\s*", text.lower())
        if not match or not all(32 <= int(side) <= MAX_SIDE for side in match.groups()):
            raise Nas3dError(
                f"size must be HEIGHTxWIDTH such as 384x768, from 32 to {MAX_SIDE}, not '{text}'"
            )
        reach = self._within_reach(192) if max_disparity is None else max_disparity
        if not 1 <= reach <= MAX_DISPARITY:
            raise Nas3dError(f"max disparity must be from 1 to {MAX_DISPARITY}, not {reach}")
        return {"size": [int(side) for side in match.groups()], "max_disparity": reach}

    def validation_shape(self) -> Shape:
        batches = self.task.validation_batches()
        size = np.max([batch["disparity"].shape[2:] for batch in batches], axis=0).tolist()
        most = max(int(batch["max_disparity"]) for batch in batches)
        return self.shape(size, self._within_reach(most))

    def _within_reach(self, disparity: int) -> int:
        return min(disparity, getattr(self.supernet, "reach", disparity))

    def validate(self, runner: Runner) -> dict[str, float]:
        def estimate(batch: Batch) -> Estimate:
            rows, columns = fill(runner.inputs, [batch[name][0].numpy() for name in VIEWS])
            found = runner(runner.inputs)
            disparity, confidence = (found[name][..., :rows, :columns] for name in self.outputs)
            return Estimate(torch.from_numpy(disparity), torch.from_numpy(confidence))

        return self.task.metrics((estimate(b), b) for b in self.task.validation_batches())

    def description(self, network: nn.Module) -> Mapping[str, object]:
        count = sum("hazard" not in batch for batch in self.task.validation_batches())
        kind = (
            "validation pairs of its run"
            if self.task.folder or self.task.data
            else "procedural scenes"
        )
        return {"validated_on": f"{count} {kind}"}

    def examples(self, shape: Shape, data: Path | None) -> Iterable[Feeds]:
        pairs: Sequence[Sequence[np.ndarray]]
        if data is not None:
            pairs = [files.views() for files in spread(find_pairs(data, truth=False), _INT8_PAIRS)]
        else:
            # Crops repeat to fill the graph. Enlarged, they would be blurrier than any photograph.
            batches = self.task.calibration_batches()
            crop = batches[0]["left"].shape[1:3]
            rows, columns = np.ix_(*map(np.mod, map(np.arange, shape["size"]), crop))
            crops = [(b, index) for b in batches for index in range(len(b["left"]))]
            pairs = [
                [batch[name][index].numpy()[rows, columns] for name in VIEWS]
                for batch, index in spread(crops, _INT8_PAIRS)
            ]
        for views in pairs:
            feeds = {name: np.empty((1, *shape["size"], 3), np.uint8) for name in VIEWS}
            fill(feeds, views)
            yield feeds

    def tolerances(self, expected: Feeds, precision: str) -> dict[str, Tolerance]:
        # Rounding can tip a tie between two distant levels, so a few pixels may differ widely.
        share, limit = _TOLERANCES[precision]
        return {
            "disparity": Tolerance(share=share, limit=limit, unit="px"),
            "confidence": Tolerance(share=share, limit=min(limit, 0.3), unit=""),
        }


class _Deployed(nn.Module):
    def __init__(self, network: nn.Module, max_disparity: int) -> None:
        super().__init__()
        self.network, self.max_disparity = network, max_disparity

    def forward(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        """Views as a camera gives them. TensorRT can do nothing with bytes but cast them."""
        left, right = (view.float().permute(0, 3, 1, 2) for view in (left, right))
        disparity, confidence, *_ = self.network(left, right, self.max_disparity)
        return disparity.clamp(0, self.max_disparity), confidence * sighted(left)
