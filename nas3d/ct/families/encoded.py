"""What the families on slice features share: one pass of the frozen encoder over the cohort."""

from __future__ import annotations

import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nas3d.artifacts.tensors import load_tensors, save_tensors
from nas3d.ct.cohort.store import read_cohort
from nas3d.ct.data import CtData
from nas3d.ct.families.family import Family
from nas3d.search_spaces.focal_ct import HEADS, cells_of
from nas3d.search_spaces.slice_ct import Block, blocks_of, encode, slice_encoder, weighted

ENCODER_FILE = "encoder.safetensors"
_POOLED = "features.safetensors"


def stored_encoder(run: Path) -> nn.Module:
    encoder = slice_encoder(None)
    encoder.load_state_dict(load_tensors(run / ENCODER_FILE))
    return encoder


@dataclass(frozen=True)
class Encoded(Family):
    """Its heads are cheap to fit, so they are judged by cross-validation."""

    bf16_on_cpu = True

    @cached_property
    def scans(self) -> CtData:
        return CtData(self.source, self.options, self.seed, self.test_fold, self.finding)

    def inner_folds(self) -> tuple[np.ndarray, np.ndarray]:
        """The training and validation scans, and the fold that holds each one out."""
        scans = self.scans.within("train", "val")
        labels, patients = self.scans.labels[scans], self.scans.patients[scans]
        dealt = dict.fromkeys(patients[np.argsort(labels, kind="stable")].tolist())
        turns = {patient: number % HEADS for number, patient in enumerate(dealt)}
        return scans, np.array([turns[patient] for patient in patients.tolist()])

    @cached_property
    def encoder(self) -> nn.Module:
        kind = torch.bfloat16 if self.precision == "bf16" else torch.float32
        encoder: Any = stored_encoder(self.run_folder)
        return encoder.to(self.device, kind, memory_format=torch.channels_last)

    @torch.no_grad()
    def _encode(self, view: Tensor) -> tuple[list[Tensor], Tensor]:
        """Each block's pooled features, and the cells."""
        features = encode(self.encoder, view, self.viewer.size)
        pooled = [weighted(features, block)[0].sum((1, 2, 3)).cpu() for block in blocks_of()]
        return pooled, cells_of(features[0]).half()

    def setup_seconds(self) -> float:
        if (self.cache / _POOLED).exists():
            return 0.0
        cohort = read_cohort(self.source)
        for _ in range(2):  # the first sets up kernels
            start = time.monotonic()
            self._encode(torch.rand(1, 1, *cohort.preprocessing.size, device=self.device))
        return len(cohort.scans) * (time.monotonic() - start)

    def _read_slices(self) -> None:
        if (self.cache / _POOLED).exists():
            return
        each = []
        for scan, (pooled, cells) in enumerate(map(self._encode, self.views("reading slices"))):
            each.append(pooled)
            if "focal" in self.space.choices["family"]:
                save_tensors(self.cache / f"cells-{scan}.safetensors", {"cells": cells})
        blocks = enumerate(zip(*each, strict=True))
        save_tensors(self.cache / _POOLED, {str(n): torch.stack(own) for n, own in blocks})

    @cached_property
    def pooled(self) -> dict[Block, Tensor]:
        """Each block's (scans, C)."""
        self._read_slices()
        stored = load_tensors(self.cache / _POOLED)
        return {block: stored[str(n)] for n, block in enumerate(blocks_of())}

    def cells(self, scan: int) -> Tensor:
        """(slices, h, w, C)"""
        self._read_slices()
        cells = load_tensors(self.cache / f"cells-{scan}.safetensors")["cells"]
        return cells.to(self.device).float()
