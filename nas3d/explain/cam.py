"""`nas3d.cam`. Imports torch only for Grad-CAM."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from nas3d.artifacts.files import check_free
from nas3d.errors import Nas3dError, needing_train_extra
from nas3d.runtime.cam import FILES, class_evidence, write_cam
from nas3d.runtime.loading import load

log = logging.getLogger("nas3d")


def cam(
    bundle: str | Path,
    scan: str | Path,
    out: str | Path,
    *,
    target: str | None = None,
    layer: str | None = None,
    space: str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write where the model finds evidence for the class `target`, by default the predicted one.

    With `layer` it is that layer's Grad-CAM, for which a user's own `space` must be named.
    """
    model = load(bundle)
    if model.manifest["task"] != "ct":
        raise Nas3dError(f"{bundle} is not a CT bundle, so it has no class activation maps")
    if target is not None and target not in model.classes:
        raise Nas3dError(f"unknown class '{target}'; the classes are {', '.join(model.classes)}")
    check_free(Path(out), FILES, overwrite)
    found = model(scan)
    name = target or found.prediction
    index = model.classes.index(name)
    if layer is None:
        raw = class_evidence(found.maps, index)
    else:
        with needing_train_extra("Grad-CAM"):
            from nas3d.explain.grad_cam import grad_cam, rebuild
        network = rebuild(model.bundle, space)
        raw = grad_cam(network, found.volume, index, layer, model.manifest["mirrored"])
    summary = write_cam(model, found, name, raw, Path(out), overwrite)
    if not summary["positive_evidence"]:
        log.warning("the map holds no positive evidence for '%s', so it is all zeros", name)
    return {"out": str(out)} | summary
