"""`nas3d.load`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nas3d.artifacts.bundle import Bundle
from nas3d.products import product_named


def load(
    bundle: str | Path,
    backend: str | None = None,
    threads: int | None = None,
    *,
    calib: str | Path | Mapping[str, Any] | Sequence[Any] | None = None,
    focal: float | str | None = None,
    baseline: str | None = None,
    principal: str | Sequence[float] | None = None,
    zoom: float | None = None,
    max_depth: float | str | None = None,
    resized: bool = False,
    rectified: bool = False,
    check: bool = True,
    min_confidence: float | None = None,
) -> Any:
    """A `StereoModel` or `CtModel`, by default on this machine's fastest backend.

    The other options are for stereo. `calib`, or `focal` with a `baseline` such as "12cm", gives
    depth. The views may be `resized` from the calibration's size, or `rectified` already.
    `principal` is (x, y) for `focal`, a `zoom` below 1 keeps more of raw views, and there is no
    depth past `max_depth` metres.
    """
    opened = Bundle.open(Path(bundle))
    return product_named(opened.manifest["task"], bundle).model()(
        opened,
        backend,
        threads,
        calib=calib,
        focal=focal,
        baseline=baseline,
        principal=principal,
        zoom=zoom,
        max_depth=max_depth,
        resized=resized,
        rectified=rectified,
        check=check,
        min_confidence=min_confidence,
    )
