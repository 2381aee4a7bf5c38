"""What the bundle of an ensemble needs, beyond what every CT bundle does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nas3d.ct.cam.tracing import GeometryTracer
from nas3d.ct.exporter import CtExporter
from nas3d.ct.families.ensemble import Jury
from nas3d.ct.families.task import FamiliesTask
from nas3d.ct.families.verdict import voxel_of
from nas3d.search_spaces.ct_families import Shared
from nas3d.train.config import Config, fresh_space


class FamiliesExporter(CtExporter):
    task: FamiliesTask

    def description(self, network: Any) -> Mapping[str, object]:
        pairs = list(zip(self.task.findings(), network.findings, strict=True))
        heads = [self._of_jury(task, jury, network.encoder) for task, jury in pairs]
        held = len(self.task.held_out(network.findings[0].votes)[0])
        common = self._of_cohort(f"{held} held-out scans")
        common["space_arguments"] = self.task.space_arguments()
        if len(heads) == 1:
            return common | heads[0]
        return common | {"classes": [head["positive"] for head in heads], "findings": heads}

    def _of_jury(
        self, task: FamiliesTask, jury: Jury, encoder: nn.Module | None
    ) -> dict[str, object]:
        lead: Any = jury.members[0]
        (volume,), steps = self.check_inputs(self.shape()).values(), task.cohort.preprocessing
        with torch.no_grad(), GeometryTracer(volume) as tracer:
            maps = lead(volume, Shared(encoder))[1]
        geometry = tracer.geometry(maps, task.mirrored and lead.family == "whole")
        calibration = task.calibration(*task.held_out(jury.votes))
        space = fresh_space(Config(space="ct_families"), task)
        return self._head(task, calibration, geometry, _Quick(jury, encoder)) | {
            "family": lead.family,
            "voxel": voxel_of(lead, steps),
            "window": np.interp(lead.window, (0, 1), steps.window).round(1).tolist(),
            "members": [space.active(member.arch) for member, _ in jury.votes],
        }


class _Quick(nn.Module):
    """One finding's networks, in BF16 where that is faster: a map's check takes many passes."""

    def __init__(self, jury: Jury, encoder: nn.Module | None) -> None:
        super().__init__()
        self.jury, self.encoder = jury, encoder

    def forward(self, volume: Tensor) -> list[Tensor]:
        with torch.autocast("cpu", torch.bfloat16, torch.cpu._is_avx512_bf16_supported()):
            return [output.float() for output in self.jury(volume, Shared(self.encoder))]
