"""The network of a bundle from `ct_families`: for each finding, a weighted mean of networks."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nas3d.artifacts.run import NETWORK
from nas3d.artifacts.tensors import load_tensors
from nas3d.ct.families.encoded import stored_encoder
from nas3d.ct.families.members import Votes, view_of
from nas3d.search_spaces.ct_families import ON_SLICES, Shared
from nas3d.space import Space


class Jury(nn.Module):
    """One finding's networks. Those with the first one's view make the map."""

    def __init__(self, run: Path, space: Space, votes: Votes) -> None:
        super().__init__()
        self.votes = votes
        self.members = nn.ModuleList(
            space.restore(m.arch, load_tensors(run / m.folder / NETWORK)) for m, _ in votes
        )
        offsets = np.sum([weight * np.array(member.offsets) for member, weight in votes], 0)
        self.register_buffer("offsets", torch.tensor(offsets, dtype=torch.float32))

    def forward(self, volume: Tensor, shared: Shared) -> tuple[Tensor, Tensor]:
        lead = view_of(self.votes[0][0].arch)
        leading = sum(weight for member, weight in self.votes if view_of(member.arch) == lead)
        logits: Any = self.offsets
        maps = []
        for network, (member, weight) in zip(self.members, self.votes, strict=True):
            evidence = network(volume, shared)
            logits = evidence.logits * (weight * member.scale) + logits
            if view_of(member.arch) == lead:
                maps.append(evidence.maps * (weight * member.scale / leading))
        return logits, sum(maps[1:], maps[0])


class Ensemble(nn.Module):
    """Gives each finding's logits and maps in turn, for one scan."""

    def __init__(self, run: Path, space: Space, findings: Sequence[Votes]) -> None:
        super().__init__()
        self.findings: Any = nn.ModuleList(Jury(run, space, votes) for votes in findings)
        on_slices = any(member.family in ON_SLICES for votes in findings for member, _ in votes)
        self.encoder = stored_encoder(run) if on_slices else None
        self.eval()

    def forward(self, volume: Tensor) -> tuple[Tensor, ...]:
        shared = Shared(self.encoder)
        return tuple(output for jury in self.findings for output in jury(volume, shared))
