"""The CT task: a volume in; class logits, and each class's map of evidence, out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nas3d.artifacts.files import salted
from nas3d.artifacts.run import COHORT, PREDICTIONS
from nas3d.artifacts.sheets import write_sheet
from nas3d.datasets.cohorts import summary
from nas3d.datasets.scan_listing import list_scans
from nas3d.errors import Nas3dError
from nas3d.runtime.class_metrics import Cases, class_figures, fold_summary
from nas3d.runtime.ct import network_input, softmax
from nas3d.runtime.parity import Tolerance
from nas3d.runtime.preprocessing import Preprocessing
from nas3d.runtime.runner import Feeds
from nas3d.search_spaces.ct_ops import Evidence, Mirrored
from nas3d.space import Space
from nas3d.tasks.ct_data import CtData, CtOptions
from nas3d.tasks.ct_preparation import fold_count, prepare_cohort, source_digest
from nas3d.tasks.task import Batch, Size, Task, spread

_SMOOTHING = 0.1
_MOST_EPOCHS = 30
_USUAL_MINUTES = 15
_INT8_SCANS = 32
_TOLERANCES = {"fp32": (1.0, 1e-3), "fp16": (1.0, 0.02), "int8": (0.95, 0.25)}


class CtTask(Task):
    name = "ct"
    objective = "log_loss"
    outputs = ("logits", "cam")
    Options = CtOptions
    bf16_on_cpu = False  # it gives NaN gradients where a volume is two voxels deep
    space_needs_data = True
    test_fold = 0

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

    def seen(self, salt: str) -> dict[str, Any]:
        used = (scan for scan in self._data.cohort.scans if scan["split"] != "test")
        return {
            "hashes": sorted(salted(scan["hash"], salt) for scan in used),
            "source": salted(source_digest(self._source, self.options), salt),
        }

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
        tasks: list[Task] = [self]
        for fold in range(1, fold_count(self._data.cohort, self.options)):
            task = CtTask(self.options, self.seed, self.data)
            task.folder, task.test_fold = self.folder, fold
            tasks.append(task)
        return tasks

    def space_arguments(self) -> dict[str, Any]:
        return {"classes": len(self._data.cohort.classes), "size": self.shape()["size"]}

    def run(self, network: nn.Module, batch: Batch) -> Evidence:
        return Evidence(*network(batch["volume"].contiguous(memory_format=torch.channels_last_3d)))

    def infer(self, network: nn.Module, batch: Batch) -> Any:
        return self.apply(self.graph(network, self.shape()), batch)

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

    def figures(self, outputs: Iterable[tuple[Any, Batch]]) -> dict[str, float]:
        cases = self._cases(*_chances(outputs))
        surprise = -np.log(cases.chances[np.arange(len(cases.labels)), cases.labels] + 1e-9)
        balanced = np.mean([surprise[cases.labels == c].mean() for c in np.unique(cases.labels)])
        defined = {name: value for name, value in cases.point().items() if math.isfinite(value)}
        return defined | {"log_loss": float(balanced)}

    def _cases(self, scans: np.ndarray, chances: np.ndarray) -> Cases:
        labels, patients = self._data.labels[scans], self._data.patients[scans]
        return Cases.of_scans(labels.tolist(), chances, patients.tolist())

    def test(self, networks: Sequence[nn.Module]) -> dict[str, Any]:
        """Each test scan is scored by the one network that never met its patient."""
        cohort, results = self._data.cohort, {"cohort": summary(self._data.cohort)}
        if "test" not in self._data.splits:
            return results
        folds = []
        for task, network in zip(self.folds(), networks, strict=True):
            assert isinstance(task, CtTask)
            folds.append(_chances((self.infer(network, b), b) for b in task._data.batches("test")))
        scans, chances = map(np.concatenate, zip(*folds, strict=True))
        figures = class_figures(self._cases(scans, chances), cohort.classes)
        if len(folds) > 1:
            figures |= fold_summary([class_figures(self._cases(*f), cohort.classes) for f in folds])
        rows = [
            {name: cohort.scans[scan][name] for name in ("source", "patient", "label", "fold")}
            | {f"p_{name}": round(p, 6) for name, p in zip(cohort.classes, row, strict=True)}
            for scan, row in zip(scans, chances.tolist(), strict=True)
        ]
        assert self.folder is not None
        write_sheet(self.folder / PREDICTIONS, rows)
        return results | {"test": figures}

    def shape(self, size: Size = None, max_disparity: int | None = None) -> dict[str, Any]:
        if size is not None or max_disparity is not None:
            raise Nas3dError("a CT model's size is fixed in its search, by the key 'volume'")
        return self._data.cohort.preprocessing

    def description(self, space: Space) -> dict[str, Any]:
        return {
            "classes": self._data.cohort.classes,
            "synthetic": self._data.cohort.synthetic,
            "mirrored": self.options.flips == "all",
            "centred_maps": getattr(space.supernet, "centred_maps", False),
        }

    def graph(self, network: nn.Module, shape: dict[str, Any]) -> nn.Module:
        return Mirrored(network).eval() if self.options.flips == "all" else network

    def check_inputs(self, shape: dict[str, Any]) -> dict[str, Tensor]:
        blobs = torch.from_numpy(np.random.default_rng(0).random((1, 1, 6, 6, 6), np.float32))
        return {"volume": F.interpolate(blobs**3, shape["size"], mode="trilinear")}

    def examples(self, shape: dict[str, Any], data: Path | None) -> Iterable[Feeds]:
        if data is None:
            batches = itertools.islice(self._data.batches("train"), 4)
            volumes = [volume.numpy()[None] for batch in batches for volume in batch["volume"]]
        else:
            steps = Preprocessing.from_stored(shape)
            sources = [entry.source for entry in list_scans(data, None).entries]
            volumes = [network_input(steps, source)[2] for source in spread(sources, _INT8_SCANS)]
        return [{"volume": volume} for volume in volumes]

    def tolerances(self, expected: Feeds, precision: str) -> dict[str, Tolerance]:
        share, relative = _TOLERANCES[precision]
        return {
            name: Tolerance(share=share, limit=relative * float(1 + np.abs(values).max()), unit="")
            for name, values in expected.items()
        }


def _chances(outputs: Iterable[tuple[Any, Batch]]) -> tuple[np.ndarray, np.ndarray]:
    """The scans' numbers, and their class probabilities."""
    pairs = [(batch["scan"].numpy(), output.logits.cpu().numpy()) for output, batch in outputs]
    scans, logits = map(np.concatenate, zip(*pairs, strict=True))
    return scans, softmax(logits)
