"""`nas3d.load`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nas3d.artifacts.bundle import Bundle
from nas3d.errors import Nas3dError


def load(
    bundle: str | Path,
    backend: str | None = None,
    threads: int | None = None,
    *,
    calib: str | Path | Sequence[str | Path] | None = None,
    focal: float | str | None = None,
    baseline: str | None = None,
    resized: bool = False,
    rectified: bool = False,
    check: bool = True,
    min_confidence: float | None = None,
) -> Any:
    """A `StereoModel` or `CtModel`, by default on this machine's fastest backend.

    The other options are for stereo. `calib`, or `focal` with a `baseline` such as "12cm", gives
    depth. The views may be `resized` from the calibration's size, or `rectified` already.
    """
    opened = Bundle.open(Path(bundle))
    if (task := opened.manifest["task"]) == "stereo":
        from nas3d.runtime.camera.camera import Camera
        from nas3d.runtime.camera.formats import read_calibration
        from nas3d.runtime.stereo import StereoModel

        camera = Camera(read_calibration(calib, focal, baseline), resized, rectified, check)
        return StereoModel(opened, backend, threads, camera, min_confidence)
    if task != "ct":
        raise Nas3dError(f"{bundle} is for the task '{task}', which this nas3d cannot run")
    if calib or focal or baseline:
        raise Nas3dError(f"{bundle} is a CT bundle, which takes no camera calibration")
    from nas3d.runtime.ct import CtModel

    return CtModel(opened, backend, threads)
