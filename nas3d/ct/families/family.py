"""One family of `ct_families`, as a task on the view of the cohort that its networks see."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from nas3d.artifacts.files import read_json
from nas3d.artifacts.progress import progress
from nas3d.artifacts.run import COHORT, NETWORK, Plan
from nas3d.artifacts.tensors import load_tensors
from nas3d.ct.cohort.store import INDEX, read_cohort
from nas3d.ct.data import CtData, cohort_of_fold
from nas3d.ct.lesions import stored_marks
from nas3d.ct.preprocessing import Survey
from nas3d.ct.task import CtTask
from nas3d.search_spaces.ct_families import ON_SLICES, pooled_size
from nas3d.search_spaces.ct_ops import Evidence
from nas3d.space import Arch, Space
from nas3d.train.candidates import Phases
from nas3d.train.config import Config, fresh_space
from nas3d.train.strategy import Strategy
from nas3d.train.task import Batch
from nas3d.train.trainer import Trainer

CACHE = "cache"
SIZES = "sizes.json"
_REHEARSAL_SECONDS = 0.6
_SLICE_PACK = 0.65  # the depth of a whole scan, as a share of its width, if nothing says


def space_arguments(run: Path, fold: int, finding: int, mirrored: bool) -> Mapping[str, object]:
    """All folds build the first one's networks, so they can be joined. Windows are their own."""
    first, own = (read_cohort(cohort_of_fold(run / COHORT, number)) for number in (0, fold))
    steps, cohort = first.preprocessing, own.targets()[finding]
    spacing = steps.voxel
    if steps.stretch_slices:
        spacing[0] = _SLICE_PACK * steps.field[2] / steps.size[0]
    in_hu = steps.kind.startswith("HU") and not cohort.given_window
    sizes = read_json(run / SIZES, {"whole_voxels": float}, sealed=True)
    return {
        "classes": len(cohort.classes),
        "size": steps.size,
        "spacing": spacing,
        "window_hu": cohort.preprocessing.window if in_hu else None,
        "voxels": sizes["whole_voxels"],
        "healthy": cohort.has_healthy_class,
        "mirrored": mirrored,
        "focal": sizes.get("focal", False),  # format 2 has no such family
    }


@dataclass(frozen=True)
class Family(CtTask):
    view: Arch = field(default_factory=dict)
    """The choices of family, window and voxel size that it is fixed to."""
    device: torch.device = field(default=torch.device("cpu"))
    precision: str = "fp32"

    trial_steps: ClassVar[tuple[int, int]]
    """The fewest that tell anything, and as many as a trial needs."""
    trial_share: ClassVar[float]
    """Of a contest's time, at most."""
    has_layers: ClassVar[bool] = True
    """For a Gumbel-softmax search to choose among."""
    strategy: ClassVar[type[Strategy]] = Strategy

    def space_arguments(self) -> Mapping[str, object]:
        return space_arguments(self.run_folder, self.test_fold, self.finding, self.mirrored)

    @cached_property
    def space(self) -> Space:
        return fresh_space(Config(space="ct_families"), self)

    @cached_property
    def viewer(self) -> Any:
        """A network with this view, and no training."""
        return self.space.bind(self.space.smallest() | dict(self.view))

    @property
    def source(self) -> Path:
        return cohort_of_fold(self.run_folder / COHORT, self.test_fold)

    @cached_property
    def cache(self) -> Path:
        """Folds and findings that see the same share it."""
        steps = read_cohort(self.source).preprocessing
        key = ascii((steps, self.viewer.view_key, self.view["family"] in ON_SLICES))
        return self.run_folder / CACHE / hashlib.sha256(key.encode()).hexdigest()[:12]

    def views(self, title: str) -> Iterator[torch.Tensor]:
        """Of each scan, (1, 1, D, H, W)."""
        cohort = read_cohort(self.source)
        for index in progress(title, len(cohort.scans), items=range(len(cohort.scans))):
            volume = torch.from_numpy(cohort.volumes(self.source, [index]))
            yield self.viewer.view(volume[None].to(self.device).float())

    @cached_property
    def scans(self) -> CtData:
        if not (self.cache / INDEX).exists():
            cohort = read_cohort(self.source)
            size = pooled_size(cohort.preprocessing.size, self.viewer.body.factors)
            self.cache.mkdir(parents=True, exist_ok=True)
            viewed = replace(cohort, preprocessing=replace(cohort.preprocessing, size=size))
            viewed.save(self.cache, (x.half().cpu().numpy() for x in self.views("caching a view")))
        return CtData(self.cache, self.options, self.seed, self.test_fold, self.finding)

    def deployed(self, network: nn.Module) -> nn.Module:
        return network

    def run(self, network: Any, batch: Batch) -> Evidence:
        return super().run(network.body, batch)

    def infer(self, network: Any, batch: Batch) -> Any:
        with torch.no_grad():
            volume = batch["volume"].to(next(network.parameters()).device)
            return network.read(volume.contiguous(memory_format=torch.channels_last_3d))

    @cached_property
    def _boxes(self) -> dict[int, np.ndarray]:
        """Each marked scan's (marks, centre or half side, 3), in the view's voxels."""
        cohort, boxes = read_cohort(self.source), {}
        steps, factors = cohort.preprocessing, np.array(self.viewer.body.factors)
        padding = (np.negative(steps.size) % factors) // 2
        for scan, marks in stored_marks(self.run_folder / COHORT).items():
            shown = [(m.centre, m.half) for m in marks if m.shows(self.cohort.positive)]
            diseased = self.scans.labels[scan] or not self.cohort.has_healthy_class
            if shown and diseased and scan not in self.scans.within("test"):
                corner, sides = steps.box(Survey(**cohort.scans[scan]["survey"]))
                centres, halves = np.array(shown).swapaxes(0, 1)
                centres = ((centres + 0.5 - corner) / sides * steps.size + padding) / factors - 0.5
                boxes[scan] = np.stack([centres, halves / sides * steps.size / factors], 1)
        return boxes

    def outside_marks(
        self, scan: int, centres: np.ndarray, margin: np.ndarray
    ) -> np.ndarray | float:
        """How far beyond `margin` each cell is from the scan's marked lesions, if it has any."""
        if scan not in self._boxes:
            return 0.0
        gaps = (np.abs(centres - middle) - half - margin for middle, half in self._boxes[scan])
        return functools.reduce(np.minimum, (gap.max(1).clip(0) for gap in gaps))

    # A contest's side

    def configured(self, config: Config) -> Config:
        """For training this family's networks."""
        pinned = config.pinned | {name: str(option) for name, option in self.view.items()}
        return replace(config, pinned=pinned, seed=self.seed)

    def phases(self, folder: Path, config: Config, plan: Plan) -> Phases:
        strategy, plan = self.strategy, plan | {"precision": self.precision}
        return Phases(folder, self.configured(config), self, self.device, plan, strategy=strategy)

    def step_seconds(self, config: Config, plan: Plan, arch: Arch) -> float:
        strategy = Strategy(fresh_space(config, self), self, arch)
        plan = plan | {"precision": self.precision}
        return Trainer(strategy, config, self.device, plan).time_steps(_REHEARSAL_SECONDS)

    def setup_seconds(self) -> float:
        """What it takes before its first network, if that is much."""
        return 0.0

    def fit(
        self, folder: Path, config: Config, plan: Plan, arch: Arch
    ) -> tuple[Arch, np.ndarray, np.ndarray]:
        """Leave a network in `folder`. Returns its architecture, and scans held out with logits."""
        self.phases(folder.parent, config, plan).train(folder.name, arch, 1, keep=True)
        return arch, *self.logits(self.network(folder, arch), "val")

    def network(self, folder: Path, arch: Arch) -> nn.Module:
        return self.space.restore(arch, load_tensors(folder / NETWORK)).to(self.device)


@dataclass(frozen=True)
class Whole(Family):
    trial_steps = (80, 400)
    trial_share = 0.12
