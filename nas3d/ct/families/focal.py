"""Trains the focal family as the local one is: on synthetic anomalies, then on strongest cells.

Its heads train side by side, and each holds out a fifth of the patients.
"""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nas3d.amounts import spread
from nas3d.artifacts.progress import progress
from nas3d.artifacts.run import NETWORK, Plan
from nas3d.artifacts.tensors import load_tensors, save_tensors
from nas3d.ct.data import balanced_odds
from nas3d.ct.families.blots import with_blots, with_hidden_place
from nas3d.ct.families.encoded import Encoded
from nas3d.search_spaces.focal_ct import CELL_PX, CHANNELS, HEADS, STRONGEST, FocalHead, cells_of
from nas3d.search_spaces.slice_ct import encode_pictures, pictures_of
from nas3d.space import Arch
from nas3d.train.config import Config

_BLOTTED_SCANS, _BLOTTED_SLICES = 48, 18
_ANOMALOUS_SHARE = 0.25  # of a cell's pixels
_PLAIN, _ANOMALOUS, _HIDDEN, _UNCLEAR = range(4)  # kinds of cell
_BATCH = {_PLAIN: 336, _ANOMALOUS: 80, _HIDDEN: 48}
_WARM_UP_RATE, _BAG_RATE, _BIAS_RATE = 3e-3, 3e-4, 0.05
_DECAY = 0.1
_CELL_DROPOUT, _BAG_DROPOUT = 0.1, 0.3
_ROUND_SCANS, _ROUND_STEPS, _BAGS = 128, 25, 24
_WARM_UP_STEPS = 300  # for each round
_MOST_ROUNDS = 5  # more would learn the patients by heart
_REHEARSED_STEPS = 20


class Examples(NamedTuple):
    """Cells or bags of cells, and the inner fold of the scan that each is from."""

    features: Tensor
    labels: Tensor
    folds: Tensor


@dataclass(frozen=True)
class Focal(Encoded):
    trial_steps = (300, 1500)
    trial_share = 0.35
    has_layers = False

    def most_steps(self) -> float:
        return 3000

    def setup_seconds(self) -> float:
        seconds, start = super().setup_seconds(), time.monotonic()
        waiting = [scan for scan in self._hosts if not self._blotted_file(scan).exists()]
        if waiting:
            self._blotted(waiting.pop())
        return seconds + len(waiting) * (time.monotonic() - start)

    def step_seconds(self, config: Config, plan: Plan, arch: Arch) -> float:
        """The rounds take about twice as long as the warm-up."""
        head, count = FocalHead(2, True).to(self.device), sum(_BATCH.values())
        parts = torch.rand(count, CHANNELS), torch.arange(count) % len(_BATCH), torch.zeros(count)
        cells = Examples(*(part.to(self.device) for part in parts))
        for _ in range(2):  # the first sets up kernels
            start = time.monotonic()
            _warm_up(head, _AnomalyLoss(cells, np.random.default_rng(0)), _REHEARSED_STEPS)
        return 3 * (time.monotonic() - start) / _REHEARSED_STEPS

    def fit(
        self, folder: Path, config: Config, plan: Plan, arch: Arch
    ) -> tuple[Arch, np.ndarray, np.ndarray]:
        network: Any = self.space.extract(arch, [], self.apply).to(self.device)
        head, rng = network.body, np.random.default_rng(self.seed)
        scans, folds = self.inner_folds()
        cells = self._anomalies(dict(zip(scans.tolist(), folds.tolist(), strict=True)))
        _initialise(head, cells.features, rng)
        anomaly_loss = _AnomalyLoss(cells, rng)
        _warm_up(head, anomaly_loss, plan["steps"])
        rounds = min(_MOST_ROUNDS, math.ceil(plan["steps"] / _WARM_UP_STEPS))
        groups = [{"params": [head.bias], "lr": _BIAS_RATE, "weight_decay": 0}]
        groups.append({"params": [head.weight, *head.hidden.parameters()]})
        optimizer = torch.optim.AdamW(groups, _BAG_RATE, weight_decay=_DECAY, fused=True)
        # Scans' logits lie elsewhere than cells', and the bias follows the scans.
        cell_bias = head.bias.detach().clone()
        for _ in progress(folder.name, rounds, items=range(rounds)):
            bags = self._mine(head, scans, folds, rng)
            for _ in range(min(_ROUND_STEPS, plan["steps"])):
                optimizer.zero_grad()
                (_bag_loss(head, bags, rng) + anomaly_loss(head, cell_bias - head.bias)).backward()
                optimizer.step()
        save_tensors(folder / NETWORK, network.state_dict())
        held = [self._each_head(head, scan)[fold] for scan, fold in zip(scans, folds, strict=True)]
        return arch, scans, np.array(held)

    def logits(self, network: Any, split: str) -> tuple[np.ndarray, np.ndarray]:
        scans = self.scans.within(split)
        logits = [self._each_head(network.body, scan).mean(0) for scan in scans]
        return scans, np.reshape(logits, (len(scans), len(self.cohort.classes)))

    @torch.no_grad()
    def _each_head(self, head: FocalHead, scan: int) -> np.ndarray:
        scores = head.scores(head.standardised(self.cells(scan).flatten(0, 2)))
        return head.pool(scores).cpu().double().numpy()

    @cached_property
    def _hosts(self) -> list[int]:
        return spread(self.scans.hosts(self.scans.within("train", "val")).tolist(), _BLOTTED_SCANS)

    def _anomalies(self, fold_of: dict[int, int]) -> Examples:
        parts = []
        for scan in self._hosts:
            cells, kinds = self._blotted(scan)
            parts.append((cells, kinds, torch.full_like(kinds, fold_of[scan])))
        return Examples(*(torch.cat(own).to(self.device) for own in zip(*parts, strict=True)))

    def _blotted_file(self, scan: int) -> Path:
        return self.cache / f"blotted-{scan}.safetensors"

    @torch.no_grad()
    def _blotted(self, scan: int) -> tuple[Tensor, Tensor]:
        """Cells of some of its slices, and their kinds."""
        if not (path := self._blotted_file(scan)).exists():
            view = self.viewer.view(torch.from_numpy(self.scans.volume(scan))[None, None])
            (pictures,), rng = pictures_of(view, self.viewer.size), np.random.default_rng(scan)
            drawn = rng.permutation(pictures[:, 0].numpy())[:_BLOTTED_SLICES]
            hosts = np.stack([with_hidden_place(rng, picture) for picture in drawn])
            blotted, changed = zip(*(with_blots(rng, host) for host in hosts), strict=True)
            blotted_share, hidden_share = (
                F.avg_pool2d(torch.from_numpy(mask).float(), CELL_PX).flatten()
                for mask in (np.stack(changed), hosts != drawn)
            )
            kinds = torch.where(hidden_share > 0, _HIDDEN, _PLAIN)
            kinds[blotted_share > 0] = _UNCLEAR
            kinds[blotted_share > _ANOMALOUS_SHARE] = _ANOMALOUS
            pictures = torch.from_numpy(np.stack(blotted))[:, None].to(self.device)
            cells = cells_of(encode_pictures(self.encoder, pictures))
            save_tensors(path, {"cells": cells.flatten(0, 2).half(), "kinds": kinds})
        stored = load_tensors(path)
        return stored["cells"], stored["kinds"]

    @torch.no_grad()
    def _mine(
        self, head: FocalHead, scans: np.ndarray, folds: np.ndarray, rng: np.random.Generator
    ) -> Examples:
        """Some scans' strongest cells, as (scans, HEADS, STRONGEST, CHANNELS)."""
        labels, bags = self.scans.labels[scans], []
        drawn = rng.choice(len(scans), min(_ROUND_SCANS, len(scans)), False, balanced_odds(labels))
        for scan in scans[drawn].tolist():
            cells = self.cells(scan)
            steps = np.divide(self.viewer.size, cells.shape[:3])
            centres = (np.indices(cells.shape[:3]).reshape(3, -1).T + 0.5) * steps - 0.5
            outside = torch.tensor(self.outside_marks(scan, centres, steps / 2), device=self.device)
            cells = head.standardised(cells.flatten(0, 2))
            strength = head.scores(cells).amax(1) - 1e3 * outside
            bags.append(cells[strength.topk(min(STRONGEST, len(cells))).indices])
        marks = (torch.from_numpy(own[drawn]).to(self.device) for own in (labels, folds))
        return Examples(torch.stack(bags), *marks)


@torch.no_grad()
def _initialise(head: FocalHead, cells: Tensor, rng: np.random.Generator) -> None:
    deviation, centre = torch.std_mean(cells[:: 1 + len(cells) // 2**14].float(), 0)
    head.centre, head.gain = centre, 1 / (deviation + 0.05 * deviation.mean() + 1e-6)
    for weight in (head.hidden.weight, head.weight):
        weight.copy_(torch.from_numpy(rng.uniform(-1, 1, weight.shape) / weight.shape[-1] ** 0.5))


def _dropped(features: Tensor, share: float, rng: np.random.Generator) -> Tensor:
    """The cells of one bag, or one batch, lose the same channels."""
    kept = rng.random((*features.shape[:-2], 1, CHANNELS)) > share
    return features * torch.from_numpy(kept / (1 - share)).to(features)


def _over_heads(losses: Tensor, folds: Tensor) -> Tensor:
    """Of (HEADS, examples) losses, leaving out the examples that each head holds out."""
    return (losses * (folds != torch.arange(HEADS, device=folds.device)[:, None])).mean(1).sum()


class _AnomalyLoss:
    def __init__(self, cells: Examples, rng: np.random.Generator) -> None:
        self._cells, self._rng = cells, rng
        self._kinds = [np.flatnonzero(cells.labels.cpu() == kind) for kind in _BATCH]

    def __call__(self, head: FocalHead, shift: Tensor | float = 0) -> Tensor:
        kinds = zip(self._kinds, _BATCH.values(), strict=True)
        drawn = np.concatenate([self._rng.choice(own, count) for own, count in kinds if len(own)])
        features, labels, folds = (part[drawn] for part in self._cells)
        scores = head.scores(_dropped(head.standardised(features), _CELL_DROPOUT, self._rng))
        target = (labels == _ANOMALOUS).float().expand_as(scores)
        losses = F.binary_cross_entropy_with_logits(scores + shift, target, reduction="none")
        return _over_heads(losses.mean(1), folds)


def _warm_up(head: FocalHead, anomaly_loss: _AnomalyLoss, steps: int) -> None:
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=_DECAY, fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = _WARM_UP_RATE * (1 - step / steps)
        optimizer.zero_grad()
        anomaly_loss(head).backward()
        optimizer.step()


def _bag_loss(head: FocalHead, bags: Examples, rng: np.random.Generator) -> Tensor:
    drawn = rng.choice(len(bags.labels), _BAGS, p=balanced_odds(bags.labels.cpu().numpy()))
    features, labels, folds = (part[drawn] for part in bags)
    features = _dropped(features, _BAG_DROPOUT, rng)
    scores = head.own_scores(features.transpose(0, 1).flatten(1, 2))
    logits = head.pool(scores.unflatten(2, (_BAGS, -1)).transpose(1, 2).flatten(0, 1))
    losses = F.cross_entropy(logits, labels.repeat(HEADS), reduction="none")
    return _over_heads(losses.view(HEADS, _BAGS), folds)
