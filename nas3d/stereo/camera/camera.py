"""A user's camera: rectifies its frames, and checks them."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np

from nas3d.errors import Nas3dError
from nas3d.stereo.camera.calibration import Calibration, Rig
from nas3d.stereo.camera.check import check_views, rectified_already
from nas3d.stereo.camera.mosaic import demosaicked, is_mosaic

_FIRST_FRAMES = 3
_COLLAPSE = 0.75  # of the confidence at the last check
_RETRY_FRAMES = 10
_MOSAIC_FRAMES = 50  # the first ones may be dark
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
        self._mosaic, self._frames = False, 0
        self._raw: Sequence[np.ndarray] = ()

    @property
    def rectifies(self) -> bool:
        return bool(self._rig and self._rig.lenses)

    @property
    def changes_views(self) -> bool:
        return self.rectifies or self._mosaic

    def rectify(self, views: Sequence[np.ndarray]) -> tuple[Rig | None, Sequence[np.ndarray]]:
        if (size := views[0].shape[:2]) != self._size:
            if self._calibration:
                self._rig = self._calibration.rig(size, self._resized, self._rectified)
            self._size, self._passed, self._wait = size, 0, 0
            self._mosaic, self._frames = False, 0
        if self._frames < _FIRST_FRAMES or self._frames % _MOSAIC_FRAMES == 0:
            self._mosaic = self._mosaic or is_mosaic(views[0])
        self._frames += 1
        if self._mosaic:
            self._say("mosaic", "the views are Bayer mosaics saved as grey, and are demosaicked")
            views = [demosaicked(view) for view in views]
        self._raw = views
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
        if (
            self._rig
            and self._calibration
            and self.rectifies
            and rectified_already(self._raw, self._rig)
        ):
            raise Nas3dError(
                f"the views' rows agree as they are, though {self._calibration.source} says that "
                "they should not: pass --rectified if they are rectified already, or else give "
                "this rig's own calibration. --no-check skips this check"
            )
        finding = check_views(views, shrink, max_disparity)
        if finding and finding.fatal:
            raise Nas3dError(f"{finding.message}. --no-check skips this check")
        self._confidence = confidence
        if finding and finding.kind == "unknown":
            self._passed, self._wait = 0, _RETRY_FRAMES * ("unknown" in self._said)
        else:
            self._passed += 1
        if finding:
            self._say(finding.kind, finding.message)

    def require_pair(self, halves: Sequence[np.ndarray], source: object) -> None:
        """Refuse a single picture whose `halves` are not two views of one scene."""
        finding = check_views(halves, 1, 10**4) if self._check else None
        if finding and finding.kind == "unknown":
            raise Nas3dError(
                f"{source} does not seem to be two views side by side, as its halves have too "
                "little in common: give a left and a right image. --no-check skips this check"
            )

    def _say(self, kind: str, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            log.warning("%s", message)
