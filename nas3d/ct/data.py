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

from nas3d.artifacts.config import at_least, between
from nas3d.ct.cohort.splits import split_of_fold
from nas3d.ct.cohort.store import Cohort
from nas3d.errors import Nas3dError
from nas3d.train.task import Batch


@dataclass(frozen=True, kw_only=True)
class CtOptions:
    labels: str | None = None
    positive: str | None = None
    series: tuple[str, ...] = ()
    volume: tuple[int, int, int] | None = between(8, 512, default=None)
    window: tuple[float, float] | None = None
    k_fold: bool | Literal["auto"] = "auto"
    batch_size: int = at_least(2, default=16)
    flips: Literal["all", "none"] = "all"
    phantoms: int = at_least(20, default=400)
    calibration_batches: int = at_least(1, default=16)


def fold_folder(cohort: Path, fold: int) -> Path:
    """Where a run keeps its cohort as preprocessed without that fold's test scans."""
    return cohort / f"fold-{fold}"


class CtData:
    def __init__(self, folder: Path, options: CtOptions, seed: int, test_fold: int) -> None:
        own = fold_folder(folder, test_fold)
        self.folder, self.options, self.seed = own if own.exists() else folder, options, seed
        self.cohort = Cohort.load(self.folder)
        self.cohort.verify(self.folder)
        scans = self.cohort.scans
        self.labels = np.array([self.cohort.classes.index(scan["label"]) for scan in scans])
        self.patients = np.unique([scan["patient"] for scan in scans], return_inverse=True)[1]
        self.splits = np.array(
            [split_of_fold(s["fold"] or 0, test_fold) if test_fold else s["split"] for s in scans]
        )
        self.training = np.flatnonzero(self.splits == "train")
        # Patients go to the two halves in turn, ordered by label, so both hold every class.
        ordered = self.training[np.argsort(self.labels[self.training], kind="stable")]
        second = list(dict.fromkeys(self.patients[ordered].tolist()))[1::2]
        halves = np.isin(self.patients[self.training], second)
        self.parts = {None: self.training, 0: self.training[~halves], 1: self.training[halves]}

    def training_batch(self, step: int, half: int | None) -> Batch:
        """Every class is drawn equally often."""
        rng = np.random.default_rng([self.seed, 2 if half is None else half, step])
        pool = self.parts[half]
        if not len(pool):
            raise Nas3dError("searching needs at least two training patients")
        odds = 1 / np.bincount(self.labels[pool])[self.labels[pool]]
        batch = self._batch(rng.choice(pool, self.options.batch_size, p=odds / odds.sum()))
        field = self.cohort.preprocessing.field
        return batch | {"volume": _augmented(rng, batch["volume"], field, self.options.flips)}

    def batches(self, split: str) -> Iterator[Batch]:
        indices, size = np.flatnonzero(self.splits == split), self.options.batch_size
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
