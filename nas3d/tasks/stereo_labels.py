"""Disparity labels for pairs that have none, from a supernet's largest subnet."""

from __future__ import annotations

import cv2
import numpy as np
import torch

from nas3d.datasets.stereo_pairs import Pair
from nas3d.runtime.stereo_metrics import seen_from_both
from nas3d.space import Arch, Space
from nas3d.tasks.stereo_data import as_batch
from nas3d.tasks.task import Task

_MAX_DISPARITY = 192
_WIDEST = 1400
_RESOLUTIONS = (1.0, 1.5)
_AGREEMENT_PX = 1.5
_LEAST_CONFIDENCE = 0.6


class Labeller:
    """Looks at a pair in several ways, and keeps what they and both views agree on."""

    def __init__(self, task: Task, space: Space, device: torch.device) -> None:
        largest, options = space.largest(), space.choices.get("resolution", ())
        archs: list[Arch] = [largest | {"resolution": r} for r in _RESOLUTIONS if r in options]
        self._task = task
        self._networks = [task.subnet(space, arch).to(device) for arch in archs or [largest]]

    def __call__(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """NaN where there is no label."""
        height, width = left.shape[:2]
        scale = min(1, _WIDEST / width)
        left, right = (
            cv2.resize(view, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            for view in (left, right)
        )
        guesses = []
        for network in self._networks:
            found, confidence = self._match(network, left, right)
            # Mirrored, the right view is a left one.
            other = self._match(network, right[:, ::-1], left[:, ::-1])[0][:, ::-1]
            sure = seen_from_both(found, other) & (confidence > _LEAST_CONFIDENCE)
            guesses.append(np.where(sure, found, np.nan))
        agreed = np.ptp(guesses, axis=0) < _AGREEMENT_PX
        labels = np.where(agreed, np.mean(guesses, axis=0), np.nan) * (width / left.shape[1])
        return cv2.resize(labels, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)

    def _match(
        self, network: torch.nn.Module, left: np.ndarray, right: np.ndarray
    ) -> list[np.ndarray]:
        batch = as_batch([Pair(left, right, np.zeros(left.shape[:2]))], _MAX_DISPARITY)
        return [x[0, 0].cpu().numpy() for x in self._task.apply(network, batch)[:2]]
