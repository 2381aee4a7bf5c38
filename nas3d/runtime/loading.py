"""`nas3d.load`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from nas3d.artifacts.bundle import Bundle
from nas3d.errors import Nas3dError


def load(bundle: str | Path, backend: str | None = None, threads: int | None = None) -> Any:
    """A `StereoModel` or `CtModel`, by default on the backend and threads it was timed with."""
    opened = Bundle.open(Path(bundle))
    if (task := opened.manifest["task"]) == "stereo":
        from nas3d.runtime.stereo import StereoModel

        return StereoModel(opened, backend, threads)
    if task == "ct":
        from nas3d.runtime.ct import CtModel

        return CtModel(opened, backend, threads)
    raise Nas3dError(f"{bundle} is for the task '{task}', which this nas3d cannot run")
