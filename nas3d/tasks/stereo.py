"""The stereo task: rectified views in, the left view's disparity out."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nas3d.artifacts.files import checksum, salted
from nas3d.artifacts.run import SAMPLES
from nas3d.datasets.hazards import Hazard, risk, validation_metrics
from nas3d.datasets.stereo_layouts import find_pairs
from nas3d.errors import Nas3dError
from nas3d.export.tensors import load_groups, save_groups
from nas3d.runtime.parity import Tolerance
from nas3d.runtime.runner import Feeds
from nas3d.runtime.stereo import VIEWS, fill
from nas3d.search_spaces.stereo_ops import Estimate
from nas3d.tasks.stereo_data import StereoData, StereoOptions, check_batch
from nas3d.tasks.stereo_loss import photometric_loss, stereo_loss
from nas3d.tasks.task import Batch, Size, Task, spread

MAX_SIDE = 4096
MAX_DISPARITY = 1024
_FULL_VALIDATION_MINUTES = 8
_INT8_PAIRS = 8
_LIGHTEST_CROP = (96, 192)
_PARTS = ("calibration", "validation")
_TOLERANCES = {"fp32": (0.99, 0.01), "fp16": (0.95, 0.25), "int8": (0.8, 1.0)}


class StereoTask(Task):
    name = "stereo"
    objective = "bad2"
    outputs = ("disparity", "confidence")
    Options = StereoOptions

    @cached_property
    def _data(self) -> StereoData:
        return StereoData(self.options, self.seed, self.data)

    @cached_property
    def _samples(self) -> dict[str, list[Batch]]:
        """The calibration and validation batches: the run's own, if there is a run."""
        if self.folder is None:
            return self._make_samples(1)
        if not (self.folder / SAMPLES).exists():
            raise Nas3dError(
                f"{self.folder / SAMPLES} is gone, and calibration needs data: restore it, "
                "or give --data with pairs like those of training"
            )
        groups = load_groups(self.folder / SAMPLES).items()
        return {part: [b for name, b in groups if name.startswith(part)] for part in _PARTS}

    def _make_samples(self, stride: int) -> dict[str, list[Batch]]:
        steps = range(0, self.options.calibration_batches, stride)
        return {
            "calibration": list(map(self.training_batch, steps)),
            "validation": self._data.validation_batches(stride),
        }

    def prepare(self, run: Path, minutes: float | None, device: torch.device) -> None:
        # A short run keeps every few batches, or validating would take all of its time.
        stride = min(math.ceil(_FULL_VALIDATION_MINUTES / minutes), 8) if minutes else 1
        _save(run, self._make_samples(stride))

    def calibrate_as(self, other: Task) -> None:
        assert self.folder is not None
        self._samples["calibration"] = list(other.calibration_batches())
        _save(self.folder, self._samples)

    def seen(self, salt: str) -> dict[str, Any]:
        lefts = [pair.left for pair in self._data.training + self._data.held_out]
        with ThreadPoolExecutor(8) as readers:
            return {
                "hashes": sorted(salted(digest, salt) for digest in readers.map(checksum, lefts))
            }

    def training_batch(self, step: int, half: int | None = None) -> Batch:
        return self._data.training_batch(step, half)

    def calibration_batches(self) -> list[Batch]:
        return self._samples["calibration"]

    def validation_batches(self) -> list[Batch]:
        return self._samples["validation"]

    def epoch_steps(self) -> float:
        if not self._data.training:
            raise Nas3dError("epochs count passes over data: give data=PATH, or steps or minutes")
        return len(self._data.training) / self.options.batch_size

    def lighter(self) -> dict[str, Any]:
        options = self.options
        few = {"calibration_batches": min(options.calibration_batches, 12)}
        if options.batch_size > 2:
            return few | {"batch_size": max(2, options.batch_size // 2)}
        if options.crop[0] > _LIGHTEST_CROP[0] or options.crop[1] > _LIGHTEST_CROP[1]:
            sides = zip(options.crop, _LIGHTEST_CROP, strict=True)
            return few | {"crop": [min(side, max(least, side * 2 // 3)) for side, least in sides]}
        return {}

    def batch_elements(self) -> int:
        return self.options.batch_size * math.prod(self.options.crop)

    def has_labels(self, batch: Batch) -> bool:
        return bool(batch["disparity"].isfinite().any())

    def run(self, network: nn.Module, batch: Batch) -> Estimate:
        return Estimate(*network(*_views(batch).values(), int(batch["max_disparity"])))

    def loss(
        self,
        output: Any,
        batch: Batch,
        teacher: Any = None,
        distill: float = 0,
        weights: Sequence[float] = (),
    ) -> Tensor:
        robust = self.options.loss == "robust"
        loss = stereo_loss(output, batch["disparity"], teacher, distill, weights, robust)
        if weight := self.options.photometric:
            left, right = _views(batch).values()
            loss = loss + weight * photometric_loss(
                output.disparity, left, right, batch["disparity"]
            )
        return loss

    def figures(self, outputs: Iterable[tuple[Any, Batch]]) -> dict[str, float]:
        def plane(tensor: Tensor) -> np.ndarray:
            return tensor[0, 0].cpu().numpy()

        return validation_metrics(
            (
                Hazard(int(batch.get("hazard", Hazard.NONE))),
                plane(estimate.disparity),
                plane(estimate.confidence),
                plane(batch["disparity"]),
            )
            for estimate, batch in outputs
        )

    def error(self, figures: dict[str, float]) -> float:
        return risk(figures)

    def graph(self, network: nn.Module, shape: dict[str, Any]) -> nn.Module:
        if shape["max_disparity"] > (reach := getattr(network, "reach", math.inf)):
            raise Nas3dError(f"this space matches up to {reach} px: lower --max-disparity")
        return _Deployed(network, shape["max_disparity"]).eval()

    def check_inputs(self, shape: dict[str, Any]) -> dict[str, Tensor]:
        views = _views(check_batch(shape["size"], shape["max_disparity"]))
        return {name: view.contiguous() for name, view in views.items()}

    def shape(self, size: Size = None, max_disparity: int | None = None) -> dict[str, Any]:
        text = size if isinstance(size, str) else "x".join(map(str, size or (384, 768)))
        match = re.fullmatch(r"\s*(\d{1,9})\s*[x*,]\s*(\d{1,9})\s*", text.lower())
        if not match or not all(32 <= int(side) <= MAX_SIDE for side in match.groups()):
            raise Nas3dError(
                f"size must be HEIGHTxWIDTH such as 384x768, from 32 to {MAX_SIDE}, not '{text}'"
            )
        reach = 192 if max_disparity is None else max_disparity
        if not 1 <= reach <= MAX_DISPARITY:
            raise Nas3dError(f"max disparity must be from 1 to {MAX_DISPARITY}, not {reach}")
        return {"size": [int(side) for side in match.groups()], "max_disparity": reach}

    def replace_lost_data(self, data: Path) -> bool:
        lost = self.folder is not None and not (self.folder / SAMPLES).exists()
        if lost:
            self.folder, self.data = None, [data]
        return lost

    def examples(self, shape: dict[str, Any], data: Path | None) -> Iterable[Feeds]:
        if data is not None:
            pairs = [files.views() for files in spread(find_pairs(data, truth=False), _INT8_PAIRS)]
        else:
            # Crops repeat to fill the graph. Enlarged, they would be blurrier than any photograph.
            rows, columns = np.ix_(*map(np.mod, map(np.arange, shape["size"]), self.options.crop))
            batches = self.calibration_batches()
            crops = [(b, index) for b in batches for index in range(len(b["left"]))]
            pairs = [
                [batch[name][index].numpy()[rows, columns] for name in VIEWS]
                for batch, index in spread(crops, _INT8_PAIRS)
            ]
        for views in pairs:
            feeds = {name: np.empty((1, 3, *shape["size"]), np.float32) for name in VIEWS}
            fill(feeds, views)
            yield feeds

    def tolerances(self, expected: Feeds, precision: str) -> dict[str, Tolerance]:
        # Rounding can tip a tie between two distant levels, so a few pixels may differ widely.
        share, limit = _TOLERANCES[precision]
        return {
            "disparity": Tolerance(share=share, limit=limit, unit="px"),
            "confidence": Tolerance(share=share, limit=min(limit, 0.3), unit=""),
        }


def _save(run: Path, samples: Mapping[str, list[Batch]]) -> None:
    numbered = {f"{part}{i:06}": batch for part in _PARTS for i, batch in enumerate(samples[part])}
    save_groups(run / SAMPLES, numbered)


def _views(batch: Batch) -> dict[str, Tensor]:
    """(B, 3, H, W) floats, channels last in memory."""
    return {name: batch[name].permute(0, 3, 1, 2).float() for name in VIEWS}


class _Deployed(nn.Module):
    def __init__(self, network: nn.Module, max_disparity: int) -> None:
        super().__init__()
        self.network, self.max_disparity = network, max_disparity

    def forward(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        disparity, confidence, *_ = self.network(left, right, self.max_disparity)
        return disparity.clamp(0, self.max_disparity), confidence
