"""A user's camera: rectifies its frames, checks them, and keeps their rows in line."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from nas3d.errors import Nas3dError
from nas3d.stereo.camera.calibration import Calibration, Rig
from nas3d.stereo.camera.check import check_views, rectified_already
from nas3d.stereo.camera.frames import Frames
from nas3d.stereo.camera.mosaic import demosaicked, is_mosaic

Views = Sequence[np.ndarray]
_FIRST_FRAMES = 3
_COLLAPSE = 0.75  # of the confidence at the last check
_RETRY_FRAMES = 10
_MOSAIC_FRAMES = 50  # the first ones may be dark
_SKIP = "--no-check skips this check"
log = logging.getLogger("nas3d")


class Early(NamedTuple):
    rig: Rig
    views: Views


class Camera:
    def __init__(
        self,
        calibration: Calibration | None = None,
        resized: bool = False,
        rectified: bool = False,
        check: bool = True,
        zoom: float = 1.0,
    ) -> None:
        if not 0.1 <= zoom <= 4:
            raise Nas3dError(f"zoom must be from 0.1 to 4, not {zoom:g}")
        self.calibration, self.rectified = calibration, rectified
        self._options = resized, rectified, zoom
        self.rig: Rig | None = None
        self.proven = False
        """Whether a frame has passed the check. From then on, a fault is one frame's."""
        self._check = check
        self._said: set[str] = set()
        self._start(())

    def recalibrate(self, calibration: Calibration | None) -> None:
        self.calibration, self.rig = calibration, None
        self._start(())

    def _start(self, size: tuple[int, ...]) -> None:
        self.size, self._frames, self._mosaic = size, 0, False
        self._passed, self._wait, self._confidence = 0, 0, 0.0
        self._drift: np.ndarray | None = None

    @property
    def changes_views(self) -> bool:
        return bool(self.rig and self.rig.lenses) or self._mosaic or self._drift is not None

    def frames(self, sources: Sequence[str | Path]) -> Frames:
        return Frames(sources, bool(self.calibration and self.calibration.first_is_right))

    def take(self, views: Views) -> Views:
        """The next frame's raw `views`, demosaicked if they need it."""
        if (size := views[0].shape[:2]) != self.size:
            self.rig = self.calibration.rig(size, *self._options) if self.calibration else None
            self._start(size)
        if self._frames < _FIRST_FRAMES or self._frames % _MOSAIC_FRAMES == 0:
            self._mosaic = self._mosaic or is_mosaic(views[0])
        self._frames, self._wait = self._frames + 1, self._wait - 1
        if not self._mosaic:
            return views
        self._say("mosaic", "the views are Bayer mosaics saved as grey, and are demosaicked")
        return [demosaicked(view) for view in views]

    def rectify_early(self, views: Views | None) -> Early | None:
        """The costly part of `rectify`. Another thread may do it for the frame after this one."""
        rig = self.rig
        if views is None or rig is None or self._mosaic or tuple(rig.size) != views[0].shape[:2]:
            return None
        return Early(rig, rig.rectify(views))

    def rectify(self, views: Views, early: Early | None = None) -> Views:
        if early and early.rig is self.rig and not self._mosaic:
            left, right = early.views
        else:
            left, right = self.rig.rectify(views) if self.rig else views
        if self._drift is not None:
            flags, edge = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP, cv2.BORDER_REPLICATE
            lowered = np.array([(1, 0, 0), self._drift + np.array([0, 1, 0])])
            right = cv2.warpAffine(right, lowered, self.size[::-1], flags=flags, borderMode=edge)
        return left, right

    def is_due(self) -> bool:
        """Whether this is one of the first frames, which are checked before the network runs."""
        return self._check and self._passed < _FIRST_FRAMES and self._wait < 0

    def has_collapsed(self, confidence: float) -> bool:
        """Whether the network's mean `confidence` has fallen enough to check this frame."""
        if self._check and confidence < _COLLAPSE * self._confidence:
            return True
        self._confidence = max(self._confidence, 0.9 * self._confidence + 0.1 * confidence)
        return False

    def inspect(self, views: Views, shrink: float, max_disparity: int) -> None:
        """Refuse what `take` gave if it is wrong, and measure its drift for `rectify`."""
        if self.calibration and self.rig and self.rig.lenses and rectified_already(views, self.rig):
            raise Nas3dError(
                f"the views' rows agree as they are, though {self.calibration.source} says that "
                "they should not: pass --rectified if they are rectified already, or else give "
                f"this rig's own calibration. {_SKIP}"
            )
        finding = check_views(self.rig.rectify(views) if self.rig else views, shrink, max_disparity)
        if finding and finding.fatal:
            raise Nas3dError(f"{finding.message}. {_SKIP}")
        if finding and finding.kind == "unknown":
            self._passed, self._wait = 0, _RETRY_FRAMES * ("unknown" in self._said)
        else:
            self._passed, self.proven = self._passed + 1, True
            self._drift = finding.drift if finding else None
        if finding and finding.message:
            self._say(finding.kind, finding.message)

    def settle(self, confidence: float) -> None:
        """Take `confidence` as usual from now on, as its frame was found sound."""
        self._confidence = confidence

    def require_pair(self, halves: Views, source: object) -> None:
        """Refuse a single picture whose `halves` are not two views of one scene."""
        finding = check_views(halves, 1, 10**4) if self._check else None
        if finding and finding.kind == "unknown":
            raise Nas3dError(
                f"{source} does not seem to be two views side by side, as its halves have too "
                f"little in common: give a left and a right image. {_SKIP}"
            )

    def _say(self, kind: str, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            log.warning("%s", message)
