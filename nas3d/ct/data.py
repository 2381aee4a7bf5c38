"""Batches for the CT task, from the cohort that a run keeps at its network's size."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nas3d.artifacts.config import at_least, between, file_key
from nas3d.ct.cohort.label_sheet import Columns
from nas3d.ct.cohort.splits import split_of_fold
from nas3d.ct.cohort.store import UNLABELLED, read_cohort
from nas3d.errors import Nas3dError
from nas3d.train.task import Batch

_BATCH_VOXELS = 2**21  # at most, in a batch that is only scored


@dataclass(frozen=True, kw_only=True)
class CtOptions(Columns):
    labels: str | None = file_key()
    lesions: str | None = file_key()
    sensitivity: float | None = between(0.01, 1, default=None)
    specificity: float | None = between(0.01, 1, default=None)
    positive: str | None = None
    series: tuple[str, ...] = ()
    volume: tuple[int, int, int] | None = between(8, 512, default=None)
    window: tuple[float, float] | None = None
    k_fold: bool | Literal["auto"] = "auto"
    batch_size: int = at_least(2, default=16)
    flips: Literal["all", "none"] = "all"
    phantoms: int = at_least(20, default=400)
    calibration_batches: int = at_least(1, default=16)

    @property
    def columns(self) -> Columns:
        return Columns.of(self.patient_column, self.path_column, self.label_column, self.label_map)

    @property
    def operating_point(self) -> dict[str, float]:
        given = {"sensitivity": self.sensitivity, "specificity": self.specificity}
        return {name: least for name, least in given.items() if least}


def fold_folder(cohort: Path, fold: int) -> Path:
    """Where a run keeps its cohort as preprocessed without that fold's test scans."""
    return cohort / f"fold-{fold}"


def cohort_of_fold(cohort: Path, fold: int) -> Path:
    """A fold whose preprocessing came out as the first one's has no copy of its own."""
    return own if (own := fold_folder(cohort, fold)).exists() else cohort


def balanced_odds(labels: np.ndarray) -> np.ndarray:
    """Each example's probability, for a draw in which all classes are equally common."""
    odds = 1 / np.bincount(labels)[labels]
    return odds / odds.sum()


class CtData:
    """Of the cohort in `folder`, and of its `finding` of that number if it has several."""

    def __init__(
        self, folder: Path, options: CtOptions, seed: int, test_fold: int, finding: int = 0
    ) -> None:
        self.folder, self.options, self.seed = folder, options, seed
        self.cohort = read_cohort(folder).targets()[finding]
        scans = self.cohort.scans
        self.labels = np.array([self.cohort.classes.index(scan["label"]) for scan in scans])
        self.patients = np.unique([scan["patient"] for scan in scans], return_inverse=True)[1]
        self.splits = np.array(
            [
                split_of_fold(s["fold"] or 0, test_fold)
                if test_fold and s["split"] != UNLABELLED
                else s["split"]
                for s in scans
            ]
        )
        self.training = self.within("train")
        # Patients go to the two halves in turn, ordered by label, so both hold every class.
        ordered = self.training[np.argsort(self.labels[self.training], kind="stable")]
        second = list(dict.fromkeys(self.patients[ordered].tolist()))[1::2]
        halves = np.isin(self.patients[self.training], second)
        self.parts = {None: self.training, 0: self.training[~halves], 1: self.training[halves]}

    def training_batch(self, step: int, half: int | None) -> Batch:
        """Every class is drawn equally often."""
        rng = np.random.default_rng([self.seed, 2 if half is None else half, step])
        batch = self._batch(self.draw(rng, self.parts[half], self.options.batch_size))
        field = self.cohort.preprocessing.field
        return batch | {"volume": _augmented(rng, batch["volume"], field, self.options.flips)}

    def draw(self, rng: np.random.Generator, scans: np.ndarray, count: int) -> np.ndarray:
        if not len(scans):
            raise Nas3dError("searching needs at least two training patients")
        return rng.choice(scans, count, p=balanced_odds(self.labels[scans]))

    def hosts(self, scans: np.ndarray) -> np.ndarray:
        """Those to add synthetic anomalies to: the healthy ones, if there are any."""
        healthy = scans[self.labels[scans] == 0]
        return healthy if len(healthy) and self.cohort.has_healthy_class else scans

    def volume(self, scan: int) -> np.ndarray:
        return self.cohort.volumes(self.folder, [scan])[0].astype(np.float32)

    def prevalence(self, scans: np.ndarray) -> np.ndarray:
        """Each class's share of the patients of these `scans`."""
        labels = np.unique(np.c_[self.patients[scans], self.labels[scans]], axis=0)[:, 1]
        counts = np.bincount(labels, minlength=len(self.cohort.classes)).clip(0.5)
        return counts / counts.sum()

    def within(self, *splits: str) -> np.ndarray:
        return np.flatnonzero(np.isin(self.splits, splits))

    def batches(self, split: str) -> Iterator[Batch]:
        indices, size = self.within(split), self.options.batch_size
        size = max(1, min(size, _BATCH_VOXELS // math.prod(self.cohort.preprocessing.size)))
        return (
            self._batch(indices[start : start + size]) for start in range(0, len(indices), size)
        )

    def _batch(self, indices: np.ndarray) -> Batch:
        volumes = torch.from_numpy(self.cohort.volumes(self.folder, indices.tolist()))
        return {
            "volume": volumes[:, None].float(),
            "label": torch.from_numpy(self.labels[indices]),
            "scan": torch.from_numpy(indices),
        }


def _augmented(rng: np.random.Generator, volumes: Tensor, field: list[float], flips: str) -> Tensor:
    """Each volume slightly turned, zoomed, moved and brightened, and perhaps mirrored."""
    count = len(volumes)
    twist = rng.normal(0, 0.06, (count, 3, 3))
    twist[:, 0, 1] = rng.normal(0, 0.2, count)  # mostly about the body's long axis
    turn = torch.linalg.matrix_exp(torch.from_numpy(twist - twist.transpose(0, 2, 1))).numpy()
    zoom = np.exp(rng.normal(0, 0.04, (count, 1, 3)))
    mirror = rng.choice((-1, 1), (count, 1, 3)) if flips == "all" else 1
    sides = np.array(field[::-1])
    matrix = turn * zoom * mirror * sides / sides[:, None]
    moves = torch.from_numpy(
        np.concatenate([matrix, rng.normal(0, 0.05, (count, 3, 1))], 2)
    ).float()
    grid = F.affine_grid(moves, list(volumes.shape), align_corners=False)
    gain = torch.from_numpy(math.e ** rng.normal(0, 0.03, (count, 1, 1, 1, 1))).float()
    return F.grid_sample(volumes, grid, align_corners=False) * gain
