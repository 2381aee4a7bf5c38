"""Fits the slice family, whose head is a ridge regression on pooled features.

A head takes milliseconds to fit, so all of them are tried, each by cross-validation.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import Ridge

from nas3d.artifacts.run import NETWORK, Plan
from nas3d.artifacts.tensors import save_tensors
from nas3d.ct.data import balanced_odds
from nas3d.ct.families.encoded import Encoded
from nas3d.ct.families.members import Judged, calibrated
from nas3d.search_spaces.slice_ct import blocks_of
from nas3d.space import Arch
from nas3d.train.config import Config, pinned_choices

_PENALTIES = (0.3, 3.0)  # for each feature
_LOGIT_GAIN = 4  # from a regression's scale to about that of log odds


@dataclass(frozen=True)
class Slices(Encoded):
    trial_steps = (0, 0)
    trial_share = 0.0

    def logits(self, network: Any, split: str) -> tuple[np.ndarray, np.ndarray]:
        scans = self.scans.within(split)
        pooled = {block: own[scans].to(self.device) for block, own in self.pooled.items()}
        return scans, network.body.of_pooled(pooled).detach().cpu().double().numpy()

    def step_seconds(self, config: Config, plan: Plan, arch: Arch) -> float:
        return 0.0

    def fit(
        self, folder: Path, config: Config, plan: Plan, arch: Arch
    ) -> tuple[Arch, np.ndarray, np.ndarray]:
        """On the training and the validation scans, each of which is held out once."""
        scans, folds = self.inner_folds()
        labels, patients = self.scans.labels[scans], self.scans.patients[scans]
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
        return torch.cat([self.pooled[block][scans] for block in blocks], 1).numpy()


def _ridge(
    features: np.ndarray, labels: np.ndarray, penalty: float, classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """The weight and centre of logits for equally common classes."""
    weights = (len(labels) * balanced_odds(labels)).astype(np.float32)
    centre, spread = np.average(features, 0, weights), features.std(0)
    spread += 0.1 * spread.mean() + 1e-6
    model = Ridge(penalty * features.shape[1], fit_intercept=False)
    model.fit((features - centre) / spread, np.eye(classes, dtype=np.float32)[labels], weights)
    return _LOGIT_GAIN * model.coef_ / spread, centre
