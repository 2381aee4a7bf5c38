"""The CT task: a volume in; class logits, and each class's map of evidence, out."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor, nn
from torch.nn import functional as F

from nas3d.artifacts.run import COHORT
from nas3d.artifacts.seen import Seen, salted
from nas3d.ct.calibration import Calibration
from nas3d.ct.cohort.build import summary
from nas3d.ct.cohort.store import Cohort
from nas3d.ct.data import CtData, CtOptions
from nas3d.ct.metrics import Cases, class_metrics, fold_summary
from nas3d.ct.predictions import write_predictions
from nas3d.ct.preparation import data_digests, fold_count, prepare_cohort
from nas3d.errors import Nas3dError
from nas3d.search_spaces.ct_ops import Evidence, Mirrored
from nas3d.train.task import Batch, Task

_SMOOTHING = 0.1
_MOST_EPOCHS = 30
_USUAL_MINUTES = 15


@dataclass(frozen=True)
class CtTask(Task):
    test_fold: int = 0

    name = "ct"
    objective = "log_loss"
    Options = CtOptions
    bf16_on_cpu = False  # it gives NaN gradients where a volume is two voxels deep
    space_needs_data = True
    keeps_training_data = True

    @property
    def _source(self) -> Path | None:
        if len(self.data) > 1:
            raise Nas3dError("a CT search takes one data path: list all scans in one sheet")
        return next(iter(self.data), None)

    @cached_property
    def _data(self) -> CtData:
        assert self.folder is not None
        return CtData(self.folder / COHORT, self.options, self.seed, self.test_fold)

    def prepare(self, run: Path, minutes: float | None, device: torch.device) -> None:
        minutes, gpu = minutes or _USUAL_MINUTES, device.type == "cuda"
        prepare_cohort(run / COHORT, self._source, self.options, self.seed, minutes, gpu)

    @property
    def cohort(self) -> Cohort:
        return self._data.cohort

    @property
    def mirrored(self) -> bool:
        return self.options.flips == "all"

    def seen(self, salt: str) -> Seen:
        used = [scan for scan in self.cohort.scans if scan["split"] != "test"]
        names, content = data_digests(self._source, self.options)
        return Seen(
            salt=salt,
            hashes=sorted(salted(scan["hash"], salt) for scan in used),
            studies=sorted({salted(scan["study"], salt) for scan in used if scan.get("study")}),
            source=salted(names, salt),
            content=salted(content, salt),
        )

    def batches(self, split: str) -> Iterable[Batch]:
        return self._data.batches(split)

    def training_batch(self, step: int, half: int | None = None) -> Batch:
        return self._data.training_batch(step, half)

    def calibration_batches(self) -> Iterable[Batch]:
        return map(self.training_batch, range(self.options.calibration_batches))

    def validation_batches(self) -> Iterable[Batch]:
        return self._data.batches("val")

    def epoch_steps(self) -> float:
        return len(self._data.training) / self.options.batch_size

    def most_steps(self) -> float:
        return max(1000, _MOST_EPOCHS * self.epoch_steps())

    def folds(self) -> list[Task]:
        others = range(1, fold_count(self.cohort, self.options))
        return [self, *(replace(self, test_fold=fold) for fold in others)]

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
        """As if all classes were equally common, which is how they are trained."""
        scans, logits = _logits(outputs)
        cases, cohort = self._cases(scans, softmax(logits, axis=1)), self.cohort
        losses = -np.log(cases.probabilities[np.arange(len(cases.labels)), cases.labels] + 1e-9)
        balanced = np.mean([losses[cases.labels == c].mean() for c in np.unique(cases.labels)])
        point = cases.point(cohort.classes.index(cohort.positive) if cohort.positive else None)
        return {n: x for n, x in point.items() if math.isfinite(x)} | {"log_loss": float(balanced)}

    def _cases(
        self, scans: np.ndarray, probabilities: np.ndarray, thresholds: np.ndarray | float = 1.0
    ) -> Cases:
        labels, patients = self._data.labels[scans], self._data.patients[scans]
        return Cases.of_scans(labels.tolist(), probabilities, patients.tolist(), thresholds)

    def _scored(self, network: nn.Module, split: str) -> tuple[np.ndarray, np.ndarray]:
        return _logits((self.infer(network, batch), batch) for batch in self.batches(split))

    def calibration(self, network: nn.Module) -> Calibration:
        """Fitted on the validation scans, at the prevalence among all but the test patients."""
        data, (scans, logits) = self._data, self._scored(network, "val")
        used = data.splits != "test"
        labels = np.unique(np.c_[data.patients[used], data.labels[used]], axis=0)[:, 1]
        return Calibration.fit(logits, data.labels[scans], np.bincount(labels) / len(labels))

    def test(self, networks: Sequence[nn.Module]) -> Mapping[str, object]:
        """Each test scan is scored by the one network that never met its patient."""
        cohort, results = self.cohort, {"cohort": summary(self.cohort)}
        if "test" not in self._data.splits:
            return results
        folds = []
        for task, network in zip(self.folds(), networks, strict=True):
            assert isinstance(task, CtTask)
            calibration, (scans, logits) = task.calibration(network), task._scored(network, "test")
            thresholds = np.tile(calibration.thresholds, (len(scans), 1))
            folds.append((scans, calibration.probabilities(logits), thresholds))
        pooled = [np.concatenate(part) for part in zip(*folds, strict=True)]
        overall, *each = (
            class_metrics(self._cases(*part), cohort.classes, cohort.positive)
            for part in (pooled, *(folds if len(folds) > 1 else ()))
        )
        assert self.folder is not None
        test = {
            **overall,
            **(fold_summary(each) if each else {}),
            "thresholds": [thresholds[0].tolist() for *_, thresholds in folds],
            "predictions_checksum": write_predictions(self.folder, cohort, *pooled),
        }
        return {**results, "test": test}


def _logits(outputs: Iterable[tuple[Any, Batch]]) -> tuple[np.ndarray, np.ndarray]:
    """The scans' numbers, and their logits."""
    pairs = [(batch["scan"].numpy(), output.logits.cpu().numpy()) for output, batch in outputs]
    scans, logits = map(np.concatenate, zip(*pairs, strict=True))
    return scans, logits.astype(float)
