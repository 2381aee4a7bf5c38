"""Fits the slice family: its encoder runs once, and its head is a ridge regression.

A head takes milliseconds to fit, so all of them are tried, each by cross-validation.
"""

from __future__ import annotations

import functools
import itertools
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import Ridge
from torch import Tensor, nn

from nas3d.artifacts.run import NETWORK, Plan
from nas3d.artifacts.tensors import load_tensors, save_tensors
from nas3d.ct.cohort.store import read_cohort
from nas3d.ct.data import CtData
from nas3d.ct.families.family import Family
from nas3d.ct.families.members import Judged, calibrated
from nas3d.search_spaces.slice_ct import Block, blocks_of, encode, slice_encoder, weighted
from nas3d.space import Arch
from nas3d.train.config import Config, pinned_choices

ENCODER_FILE = "encoder.safetensors"
_FEATURES = "features.safetensors"
_PENALTIES = (0.3, 3.0)  # for each feature
_INNER_FOLDS = 5
_LOGIT_GAIN = 4  # from a regression's scale to about that of log odds


def stored_encoder(run: Path) -> nn.Module:
    encoder = slice_encoder(None)
    encoder.load_state_dict(load_tensors(run / ENCODER_FILE))
    return encoder


@dataclass(frozen=True)
class Slices(Family):
    trial_steps = (0, 0)
    trial_share = 0.0
    bf16_on_cpu = True

    @cached_property
    def scans(self) -> CtData:
        return CtData(self.source, self.options, self.seed, self.test_fold, self.finding)

    @cached_property
    def _encoder(self) -> nn.Module:
        kind = torch.bfloat16 if self.precision == "bf16" else torch.float32
        encoder: Any = stored_encoder(self.run_folder)
        return encoder.to(self.device, kind, memory_format=torch.channels_last)

    @torch.no_grad()
    def _pooled(self, view: Tensor) -> list[Tensor]:
        features = encode(self._encoder, view, self.viewer.size)
        return [weighted(features, block)[0].sum((1, 2, 3)).cpu() for block in blocks_of()]

    def setup_seconds(self) -> float:
        if (self.cache / _FEATURES).exists():
            return 0.0
        cohort = read_cohort(self.source)
        for _ in range(2):  # the first sets up kernels
            start = time.monotonic()
            self._pooled(torch.rand(1, 1, *cohort.preprocessing.size, device=self.device))
        return len(cohort.scans) * (time.monotonic() - start)

    @cached_property
    def _features(self) -> dict[Block, Tensor]:
        """Each block's (scans, C)."""
        if not (path := self.cache / _FEATURES).exists():
            blocks = zip(*map(self._pooled, self.views("reading slices")), strict=True)
            save_tensors(path, {str(n): torch.stack(own) for n, own in enumerate(blocks)})
        stored = load_tensors(path)
        return {block: stored[str(n)] for n, block in enumerate(blocks_of())}

    def logits(self, network: Any, split: str) -> tuple[np.ndarray, np.ndarray]:
        scans = self.scans.within(split)
        pooled = {block: own[scans].to(self.device) for block, own in self._features.items()}
        return scans, network.body.of_pooled(pooled).detach().cpu().double().numpy()

    def step_seconds(self, config: Config, plan: Plan, arch: Arch) -> float:
        return 0.0

    def fit(
        self, folder: Path, config: Config, plan: Plan, arch: Arch
    ) -> tuple[Arch, np.ndarray, np.ndarray]:
        """On the training and the validation scans, each of which is held out once."""
        scans = self.scans.within("train", "val")
        labels, patients = self.scans.labels[scans], self.scans.patients[scans]
        dealt = dict.fromkeys(patients[np.argsort(labels, kind="stable")].tolist())
        turns = {patient: number % _INNER_FOLDS for number, patient in enumerate(dealt)}
        folds = np.array([turns[patient] for patient in patients.tolist()])
        fit = functools.partial(_ridge, classes=len(self.cohort.classes))
        tried = []
        for head, penalty in itertools.product(self._heads(config, arch), _PENALTIES):
            features, logits = (
                self._matrix(head, scans),
                np.zeros((len(scans), len(self.cohort.classes))),
            )
            for held in (folds == fold for fold in np.unique(folds)):
                weight, centre = fit(features[~held], labels[~held], penalty)
                logits[held] = (features[held] - centre) @ weight.T
            loss = Judged.of(calibrated(logits, labels).applied(logits), labels, patients).loss
            tried.append((loss, head, penalty, logits))
        _, head, penalty, logits = min(tried, key=lambda trial: trial[0])
        network: Any = self.space.extract(head, [], self.apply)
        network.body.assign(*map(torch.from_numpy, fit(self._matrix(head, scans), labels, penalty)))
        save_tensors(folder / NETWORK, network.state_dict())
        return head, scans, logits

    def _heads(self, config: Config, arch: Arch) -> list[Arch]:
        """All that the config leaves open. A random search has drawn its one."""
        pinned = pinned_choices(config, self.space)
        free = [n for n in self.space.choices if n.startswith("slices.") and n not in pinned]
        options = itertools.product(*(self.space.choices[name] for name in free))
        heads: list[Arch] = [{**arch, **dict(zip(free, own, strict=True))} for own in options]
        return [arch] if config.strategy == "random" else heads

    def _matrix(self, arch: Arch, scans: np.ndarray) -> np.ndarray:
        blocks = blocks_of(int(arch["slices.stages"]), str(arch["slices.pooling"]))
        return torch.cat([self._features[block][scans] for block in blocks], 1).numpy()


def _ridge(
    features: np.ndarray, labels: np.ndarray, penalty: float, classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """The weight and centre of logits for equally common classes."""
    weights = (1 / np.bincount(labels)[labels]).astype(np.float32)
    weights *= len(labels) / weights.sum()
    centre, spread = np.average(features, 0, weights), features.std(0)
    spread += 0.1 * spread.mean() + 1e-6
    model = Ridge(penalty * features.shape[1], fit_intercept=False)
    model.fit((features - centre) / spread, np.eye(classes, dtype=np.float32)[labels], weights)
    return _LOGIT_GAIN * model.coef_ / spread, centre
