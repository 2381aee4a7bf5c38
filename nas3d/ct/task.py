"""The CT task: a volume in; class logits, and each class's map of evidence, out."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor, nn
from torch.nn import functional as F

from nas3d.artifacts.run import COHORT
from nas3d.artifacts.seen import Seen, salted
from nas3d.ct.calibration import Calibration
from nas3d.ct.cohort.build import summary
from nas3d.ct.cohort.store import Cohort, Row, read_cohort
from nas3d.ct.data import CtData, CtOptions, cohort_of_fold
from nas3d.ct.metrics import Cases
from nas3d.ct.model import CtModel
from nas3d.ct.predictions import FoldTest, record_test
from nas3d.ct.preparation import affordable_voxels, data_digests, fold_count, prepare_cohort
from nas3d.errors import Nas3dError
from nas3d.search_spaces.ct_ops import Evidence, Mirrored
from nas3d.train.task import Batch, Task

_SMOOTHING = 0.1
_MOST_EPOCHS = 30
USUAL_MINUTES = 15
FAMILIES_SPACE = "ct_families"
CtTaskT = TypeVar("CtTaskT", bound="CtTask")


@dataclass(frozen=True)
class CtTask(Task):
    test_fold: int = 0
    finding: int = 0

    name = "ct"
    objective = "log_loss"
    Options = CtOptions
    bf16_on_cpu = False  # it gives NaN gradients where a volume is two voxels deep
    space_needs_data = True
    keeps_training_data = True

    @classmethod
    def for_space(cls, space: str) -> type[Task]:
        from nas3d.ct.families.task import FamiliesTask

        return FamiliesTask if space == FAMILIES_SPACE else cls

    @property
    def run_folder(self) -> Path:
        assert self.folder is not None
        return self.folder

    @property
    def _source(self) -> Path | None:
        if len(self.data) > 1:
            raise Nas3dError("a CT search takes one data path: list all scans in one sheet")
        return next(iter(self.data), None)

    @cached_property
    def scans(self) -> CtData:
        folder = cohort_of_fold(self.run_folder / COHORT, self.test_fold)
        return CtData(folder, self.options, self.seed, self.test_fold, self.finding)

    def prepare(self, run: Path, minutes: float | None, device: torch.device) -> None:
        def voxels(folds: int) -> float:
            return affordable_voxels((minutes or USUAL_MINUTES) / folds, device.type == "cuda")

        if len(self.options.label_column) < 2:
            prepare_cohort(run / COHORT, self._source, self.options, self.seed, voxels)
        if len(self.options.label_column) > 1 or read_cohort(run / COHORT).findings:
            raise Nas3dError(f"several findings need space={FAMILIES_SPACE}")
        if self.options.lesions:
            raise Nas3dError(f"lesions supervise space={FAMILIES_SPACE} only")

    @property
    def cohort(self) -> Cohort:
        return self.scans.cohort

    @property
    def mirrored(self) -> bool:
        return self.options.flips == "all"

    def used_scans(self) -> list[Row]:
        """Those that the bundle is trained or chosen on."""
        return [scan for scan in self.cohort.scans if scan["split"] != "test"]

    def seen(self, salt: str) -> Seen:
        used = self.used_scans()
        names, content = data_digests(self._source, self.options)
        return Seen(
            salt=salt,
            hashes=sorted(salted(scan["hash"], salt) for scan in used),
            studies=sorted({salted(scan["study"], salt) for scan in used if scan.get("study")}),
            source=salted(names, salt),
            content=salted(content, salt),
        )

    def batches(self, split: str) -> Iterable[Batch]:
        return self.scans.batches(split)

    def training_batch(self, step: int, half: int | None = None) -> Batch:
        return self.scans.training_batch(step, half)

    def calibration_batches(self) -> Iterable[Batch]:
        return map(self.training_batch, range(self.options.calibration_batches))

    def validation_batches(self) -> Iterable[Batch]:
        return self.scans.batches("val")

    def epoch_steps(self) -> float:
        return len(self.scans.training) / self.options.batch_size

    def most_steps(self) -> float:
        return max(1000, _MOST_EPOCHS * self.epoch_steps())

    def folds(self: CtTaskT) -> list[CtTaskT]:
        others = range(1, fold_count(read_cohort(self.run_folder / COHORT), self.options))
        return [self, *(replace(self, test_fold=fold) for fold in others)]

    def findings(self: CtTaskT) -> list[CtTaskT]:
        """The task once for each of its findings, or else once."""
        count = len(read_cohort(self.run_folder / COHORT).findings)
        return [self, *(replace(self, finding=number) for number in range(1, count))]

    def space_arguments(self) -> Mapping[str, object]:
        return {"classes": len(self.cohort.classes), "size": self.cohort.preprocessing.size}

    def deployed(self, network: nn.Module) -> nn.Module:
        return Mirrored(network).eval() if self.mirrored else network

    def run(self, network: nn.Module, batch: Batch) -> Evidence:
        return Evidence(*network(batch["volume"].contiguous(memory_format=torch.channels_last_3d)))

    def infer(self, network: nn.Module, batch: Batch) -> Any:
        return self.apply(self.deployed(network), batch)

    def loss(
        self,
        output: Any,
        batch: Batch,
        teacher: Any = None,
        distill: float = 0,
        weights: Sequence[float] = (),
    ) -> Tensor:
        logits = output.logits.float()
        target = F.one_hot(batch["label"], logits.shape[1]).float()
        if teacher:
            target = target.lerp(teacher.logits.detach().float().softmax(1), distill)
        return F.cross_entropy(logits, target, label_smoothing=_SMOOTHING)

    def metrics(self, outputs: Iterable[tuple[Any, Batch]]) -> dict[str, float]:
        return self.metrics_of(*collected(outputs))

    def metrics_of(self, scans: np.ndarray, logits: np.ndarray) -> dict[str, float]:
        """As if all classes were equally common, which is how they are trained."""
        labels, patients, cohort = self.scans.labels[scans], self.scans.patients[scans], self.cohort
        cases = Cases.of_scans(labels.tolist(), softmax(logits, axis=1), patients.tolist())
        losses = -np.log(cases.probabilities[np.arange(len(cases.labels)), cases.labels] + 1e-9)
        balanced = np.mean([losses[cases.labels == c].mean() for c in np.unique(cases.labels)])
        point = cases.point(cohort.classes.index(cohort.positive) if cohort.positive else None)
        return {n: x for n, x in point.items() if math.isfinite(x)} | {"log_loss": float(balanced)}

    def logits(self, network: nn.Module, split: str) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of that split's scans, and their logits."""
        if not len(scans := self.scans.within(split)):
            return scans, np.zeros((0, len(self.cohort.classes)))
        return collected((self.infer(network, batch), batch) for batch in self.batches(split))

    def held_out_logits(self, model: CtModel) -> tuple[np.ndarray, np.ndarray]:
        """As `logits`, of the run's bundle on scans that it has not learnt from."""
        scans = self.scans.within("val")
        found = (model.runner({"volume": self.scans.volume(scan)[None, None]}) for scan in scans)
        return scans, np.array([outputs["logits"][0] for outputs in found])

    def calibration(self, scans: np.ndarray, logits: np.ndarray) -> Calibration:
        """Fitted on held-out `scans`, at the prevalence among all but the test patients."""
        data, cohort = self.scans, self.cohort
        prevalence = data.prevalence(np.union1d(data.within("train", "val"), scans))
        positive = cohort.classes.index(cohort.positive or cohort.classes[-1])
        point = self.options.operating_point
        return Calibration.fit(logits, data.labels[scans], prevalence, point, positive)

    def test(self, networks: Sequence[nn.Module]) -> Mapping[str, object]:
        """Each test scan is scored by the one network that never met its patient."""
        results = {"cohort": summary(self.cohort)}
        if "test" not in self.scans.splits:
            return results
        folds = []
        for task, network in zip(self.folds(), networks, strict=True):
            calibration = task.calibration(*task.logits(network, "val"))
            scans, logits = task.logits(network, "test")
            folds.append(FoldTest(scans, calibration.probabilities(logits), calibration.thresholds))
        return {**results, "test": record_test(self.run_folder, self.cohort, folds)}


def collected(outputs: Iterable[tuple[Any, Batch]]) -> tuple[np.ndarray, np.ndarray]:
    """The scans' numbers, and their logits."""
    pairs = [(batch["scan"].numpy(), output.logits.cpu().numpy()) for output, batch in outputs]
    scans, logits = map(np.concatenate, zip(*pairs, strict=True))
    return scans, logits.astype(float)


def mean_metrics(each: Sequence[Mapping[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for metrics in each for name in metrics)
    return {name: float(np.mean([m[name] for m in each if name in m])) for name in names}
