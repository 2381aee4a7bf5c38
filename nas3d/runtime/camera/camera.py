"""A user's camera: rectifies its frames, and checks them."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np

from nas3d.errors import Nas3dError
from nas3d.runtime.camera.calibration import Calibration, Rig
from nas3d.runtime.camera.check import check_views

_FIRST_FRAMES = 3
_COLLAPSE = 0.75  # of the confidence at the last check
_RETRY_FRAMES = 10
log = logging.getLogger("nas3d")


class Camera:
    def __init__(
        self,
        calibration: Calibration | None = None,
        resized: bool = False,
        rectified: bool = False,
        check: bool = True,
    ) -> None:
        self._calibration, self._resized, self._rectified = calibration, resized, rectified
        self._check = check
        self._size: tuple[int, ...] = ()
        self._rig: Rig | None = None
        self._passed, self._wait, self._confidence = 0, 0, 0.0
        self._said: set[str] = set()

    @property
    def rectifies(self) -> bool:
        return bool(self._rig and self._rig.lenses)

    def rectify(self, views: Sequence[np.ndarray]) -> tuple[Rig | None, Sequence[np.ndarray]]:
        if (size := views[0].shape[:2]) != self._size:
            if self._calibration:
                self._rig = self._calibration.rig(size, self._resized, self._rectified)
            self._size, self._passed, self._wait = size, 0, 0
        return self._rig, self._rig.rectify(views) if self._rig else views

    def watch(
        self, views: Sequence[np.ndarray], shrink: float, max_disparity: int, confidence: float = 0
    ) -> None:
        """Check the first frames, and any on which the network's mean `confidence` collapses."""
        self._wait -= 1
        due = self._passed < _FIRST_FRAMES and self._wait < 0
        if not self._check or not (due or confidence < _COLLAPSE * self._confidence):
            self._confidence = max(self._confidence, 0.9 * self._confidence + 0.1 * confidence)
            return
        finding = check_views(views, shrink, max_disparity)
        if finding and finding.fatal:
            raise Nas3dError(f"{finding.message}. --no-check skips this check")
        self._confidence = confidence
        if finding and finding.kind == "unknown":
            self._passed, self._wait = 0, _RETRY_FRAMES * ("unknown" in self._said)
        else:
            self._passed += 1
        if finding and finding.kind not in self._said:
            self._said.add(finding.kind)
            log.warning("%s", finding.message)
