"""The stereo task: rectified views in, the left view's disparity out."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nas3d.artifacts.run import SAMPLES
from nas3d.artifacts.seen import Seen, checksums, salted
from nas3d.artifacts.tensors import load_groups, save_groups
from nas3d.errors import Nas3dError
from nas3d.search_spaces.stereo_ops import Estimate
from nas3d.stereo.data import StereoData, StereoOptions
from nas3d.stereo.datasets.sketches import sketches
from nas3d.stereo.hazards import Hazard, risk, validation_metrics
from nas3d.stereo.loss import photometric_loss, stereo_loss
from nas3d.stereo.model import VIEWS
from nas3d.stereo.sight import sighted
from nas3d.train.task import Batch, Task

_FULL_VALIDATION_MINUTES = 8
_LIGHTEST_CROP = (96, 192)
_PARTS = ("calibration", "validation")


class StereoTask(Task):
    name = "stereo"
    objective = "bad2"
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

    def calibrated_as(self, other: Task) -> Task:
        assert self.folder is not None
        _save(self.folder, self._samples | {"calibration": list(other.calibration_batches())})
        return replace(self)  # without the samples that this one has read

    def seen(self, salt: str) -> Seen:
        pairs = self._data.training + self._data.held_out
        files = [file for pair in pairs for file in pair.files]
        digests = dict(zip(files, checksums(files), strict=True))
        return Seen(
            salt=salt,
            hashes=sorted(salted(digests[pair.left], salt) for pair in pairs),
            content=salted("".join(digests.values()), salt),
            sketches=sketches(pair.left for pair in pairs),
        )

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

    def lighter(self) -> Mapping[str, object]:
        options = self.options
        few: dict[str, object] = {"calibration_batches": min(options.calibration_batches, 12)}
        if options.batch_size > 2:
            return few | {"batch_size": max(2, options.batch_size // 2)}
        if options.crop[0] > _LIGHTEST_CROP[0] or options.crop[1] > _LIGHTEST_CROP[1]:
            sides = zip(options.crop, _LIGHTEST_CROP, strict=True)
            return few | {"crop": [min(side, max(least, side * 2 // 3)) for side, least in sides]}
        return {}

    def batch_elements(self) -> int:
        return self.options.batch_size * math.prod(self.options.crop)

    def unlearnt(self, metrics: dict[str, float]) -> str | None:
        plain = (batch["disparity"] for batch in self.validation_batches() if "hazard" not in batch)
        truths = [truth[truth.isfinite()] for truth in plain]
        constant = torch.cat(truths).median()
        epe = sum(float((truth - constant).abs().mean()) for truth in truths) / len(truths)
        if metrics["epe"] < epe:
            return None
        return (
            f"is no better than a constant: its EPE is {metrics['epe']:.1f} px, against {epe:.1f}"
        )

    def has_labels(self, batch: Batch) -> bool:
        return bool(batch["disparity"].isfinite().any())

    def run(self, network: nn.Module, batch: Batch) -> Estimate:
        return Estimate(*network(*float_views(batch).values(), int(batch["max_disparity"])))

    def infer(self, network: nn.Module, batch: Batch) -> Estimate:
        found: Estimate = self.apply(network, batch)
        mask = sighted(float_views(batch)["left"].to(found.confidence.device))
        return found._replace(confidence=found.confidence * mask)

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
            left, right = float_views(batch).values()
            loss = loss + weight * photometric_loss(
                output.disparity, left, right, batch["disparity"]
            )
        return loss

    def metrics(self, outputs: Iterable[tuple[Any, Batch]]) -> dict[str, float]:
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

    def error(self, metrics: dict[str, float]) -> float:
        return risk(metrics)

    def with_replaced_data(self, data: tuple[Path, ...]) -> Task | None:
        lost = self.folder is not None and not (self.folder / SAMPLES).exists()
        return replace(self, folder=None, data=data) if lost else None


def _save(run: Path, samples: Mapping[str, list[Batch]]) -> None:
    numbered = {f"{part}{i:06}": batch for part in _PARTS for i, batch in enumerate(samples[part])}
    save_groups(run / SAMPLES, numbered)


def float_views(batch: Batch) -> dict[str, Tensor]:
    """(B, 3, H, W) floats, channels last in memory."""
    return {name: batch[name].permute(0, 3, 1, 2).float() for name in VIEWS}
