"""Trains the local family, where one cell in thousands may matter.

From scan labels alone it would never start. So it first learns to find synthetic anomalies, and
then, round after round, to tell the classes apart by each scan's strongest cells.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nas3d.artifacts.run import Plan
from nas3d.ct.data import balanced_odds
from nas3d.ct.families.family import Family
from nas3d.ct.families.patches import Patches, turned, with_anomalies
from nas3d.search_spaces.ct_ops import Evidence
from nas3d.search_spaces.local_ct import STRONGEST
from nas3d.space import Arch, Space
from nas3d.train.config import Config
from nas3d.train.schedule import Moment, Phase
from nas3d.train.strategy import Strategy
from nas3d.train.task import Batch

_PHASES = (Phase(epochs=0.35), Phase(epochs=0.65, rate=0.4))
_PATCHES = 128
_POOL_SCANS, _POOL_STEPS = 8, 25  # patches come from so many scans, for so many steps
_ROUND_SCANS, _ROUND_STEPS = 128, 60
_BAGS = 16
_ANOMALY_WEIGHT = 0.5


class Mining(Strategy):
    """In the second phase, each step also learns from bags: the strongest cells of a scan."""

    task: Local

    def __init__(self, space: Space, task: Local, arch: Arch) -> None:
        super().__init__(space, task, arch)
        self._mined = {"steps": torch.tensor(0)}

    def backward(
        self, batches: Sequence[Batch], rng: np.random.Generator, cast: torch.autocast, now: Moment
    ) -> Tensor:
        network: Any = self.space.bind(self.arch)
        with cast:
            loss = self.task.loss(self.task.run(network, batches[0]), batches[0])
            if now.number:
                loss = _ANOMALY_WEIGHT * loss + self._bag_loss(network.body, rng)
        loss.backward()
        return loss.detach()

    def _bag_loss(self, body: Any, rng: np.random.Generator) -> Tensor:
        if self._mined["steps"] % _ROUND_STEPS == 0:
            self._mined |= self.task.mine(body, rng)
        self._mined["steps"] += 1
        with torch.autocast("cpu", enabled=False):
            bags, labels = (x.to(self.task.device) for x in self.task.draw_bags(self._mined, rng))
        cells = body.cells(bags.flatten(0, 1)[:, None]).float()
        return F.cross_entropy(body.pool(cells.view(*bags.shape[:2], -1).transpose(1, 2)), labels)

    def state(self) -> dict[str, Tensor]:
        return self._mined

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        self._mined = tensors


@dataclass(frozen=True)
class Local(Family):
    trial_steps = (500, 2400)
    trial_share = 0.22
    strategy = Mining
    bf16_on_cpu = True

    def configured(self, config: Config) -> Config:
        return replace(super().configured(config), phases=_PHASES, weight_decay=0.02)

    def most_steps(self) -> float:
        return 6000

    def calibration_batches(self) -> Iterable[Batch]:
        return []

    @property
    def _jitter(self) -> np.ndarray:
        """How far a finding can lie from the centre of the nearest cell."""
        return np.array(self.viewer.body.strides) // 2

    @cached_property
    def _pool(self) -> Callable[[int, int | None], list[Patches]]:
        data = self.scans

        @functools.lru_cache(2)
        def pool(number: int, half: int | None) -> list[Patches]:
            scans = data.hosts(data.parts[half] if len(data.parts[half]) else data.training)
            drawn = np.random.default_rng([self.seed, number]).choice(scans, _POOL_SCANS)
            return [Patches(data.volume(scan), self.viewer.body.reach) for scan in drawn]

        return pool

    def training_batch(self, step: int, half: int | None = None) -> Batch:
        rng = np.random.default_rng([self.seed, 2 if half is None else half, step])
        pool = self._pool(step // _POOL_STEPS, half)
        plain = np.concatenate([scan.sample(rng, _PATCHES // len(pool)) for scan in pool])
        patches, anomalous = with_anomalies(rng, rng.permutation(plain), self._jitter)
        flipped = [axis for axis in (1, 2, 3) if self.mirrored and rng.random() < 0.5]
        volumes = torch.from_numpy(patches).flip(flipped)[:, None]
        return {"volume": volumes, "anomalous": torch.from_numpy(anomalous).float()}

    def run(self, network: Any, batch: Batch) -> Evidence:
        cells = network.body.cells(batch["volume"])
        return Evidence(cells.flatten(1), cells)

    def loss(self, output: Any, batch: Batch, *_: Any, **__: Any) -> Tensor:
        logits = output.logits.float()
        target = batch["anomalous"][:, None].expand_as(logits)
        return F.binary_cross_entropy_with_logits(logits, target)

    @torch.no_grad()
    def mine(
        self, body: Any, rng: np.random.Generator, most: int = _ROUND_SCANS
    ) -> dict[str, Tensor]:
        """The patches of some scans' strongest cells, with a margin to jitter in."""
        data, bags = self.scans, []
        odds = balanced_odds(data.labels[data.training])
        count = min(most, len(data.training))
        scans = rng.choice(data.training, count, replace=False, p=odds)
        # PyTorch takes ten times as long over a batch of one.
        for group in np.array_split(scans, max(1, count // 2)):
            volumes = np.stack([data.volume(scan) for scan in group])
            z, y, x = start = rng.integers(np.minimum(body.strides, volumes.shape[1:]))
            shifted = torch.from_numpy(volumes[:, None, z:, y:, x:]).to(self.device)
            maps = body.cells(body.padded(shifted)).amax(1).float().cpu().numpy()
            centres = np.indices(maps.shape[1:]).reshape(3, -1).T * body.strides + start
            for scan, volume, cells in zip(group.tolist(), volumes, maps, strict=True):
                weakness = 1e3 * self.outside_marks(scan, centres, self._jitter) - cells.ravel()
                best = np.resize(np.argsort(weakness)[:STRONGEST], STRONGEST)
                bags.append(Patches(volume, body.reach + self._jitter).at(centres[best]))
        labels = torch.from_numpy(data.labels[scans])
        return {"bags": torch.from_numpy(np.stack(bags)).half(), "labels": labels}

    def draw_bags(self, mined: Batch, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        odds = balanced_odds(mined["labels"].numpy())
        drawn, reach = rng.choice(len(odds), _BAGS, p=odds), self.viewer.body.reach
        bags = turned(rng, mined["bags"][drawn].float(), reach, self._jitter, self.mirrored)
        return bags, mined["labels"][drawn]

    def step_seconds(self, config: Config, plan: Plan, arch: Arch) -> float:
        """Half of the steps also learn from bags, and pay for mining them."""
        seconds, start = super().step_seconds(config, plan, arch), time.monotonic()
        with torch.autocast(self.device.type, torch.bfloat16, self.precision == "bf16"):
            body = self.space.extract(arch, [], self.apply).to(self.device).body
            self.mine(body, np.random.default_rng(0), _POOL_SCANS)
        mined = min(_ROUND_SCANS, len(self.scans.training)) / _POOL_SCANS / _ROUND_STEPS
        return 1.3 * seconds + 0.5 * mined * (time.monotonic() - start)
