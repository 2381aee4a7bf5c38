"""Disparity labels for pairs that have none, from a supernet's largest subnet."""

from __future__ import annotations

import cv2
import numpy as np
import torch

from nas3d.space import Arch, Space
from nas3d.stereo.data import as_batch
from nas3d.stereo.datasets.pairs import Pair
from nas3d.stereo.metrics import seen_from_both
from nas3d.train.task import Task

_MAX_DISPARITY = 192
_WIDEST = 1400
_RESOLUTIONS = (1.0, 1.25, 1.5)


class Labeller:
    """Looks at a pair at several resolutions, and takes each pixel's nearest guess.

    On real pairs, most mistakes are too far: thin things get lost, and gloss shows what it mirrors.
    """

    def __init__(self, task: Task, space: Space, device: torch.device) -> None:
        largest, options = space.largest(), space.choices.get("resolution", ())
        archs: list[Arch] = [largest | {"resolution": r} for r in _RESOLUTIONS if r in options]
        self._task = task
        self._networks = [task.subnet(space, arch).to(device) for arch in archs or [largest]]

    def __call__(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """NaN where the right view confirms no guess."""
        height, width = left.shape[:2]
        scale = min(1, _WIDEST / width)
        left, right = (
            cv2.resize(view, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            for view in (left, right)
        )
        guesses = [self._match(network, left, right) for network in self._networks]
        # Mirrored, the right view is a left one.
        other = self._match(self._networks[0], right[:, ::-1], left[:, ::-1])[:, ::-1]
        confirmed = np.any([seen_from_both(guess, other) for guess in guesses], axis=0)
        labels = np.where(confirmed, np.max(guesses, axis=0), np.nan) * (width / left.shape[1])
        return cv2.resize(labels, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)

    def _match(self, network: torch.nn.Module, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        batch = as_batch([Pair(left, right, np.zeros(left.shape[:2]))], _MAX_DISPARITY)
        return self._task.apply(network, batch).disparity[0, 0].float().cpu().numpy()
