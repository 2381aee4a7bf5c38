"""`nas3d.cam`. Imports torch only for Grad-CAM."""

from __future__ import annotations

import logging
from pathlib import Path

from nas3d.artifacts.bundle import Bundle
from nas3d.artifacts.files import check_free, protect
from nas3d.ct.cam.maps import FILES, CamSummary, write_cam
from nas3d.ct.cam.occlusion import EvidenceMap, faithful_map
from nas3d.ct.model import CtModel
from nas3d.ct.scans.files import scan_files
from nas3d.errors import Nas3dError, needing_extra

log = logging.getLogger("nas3d")


class CamResult(CamSummary):
    out: str


def cam(
    bundle: str | Path,
    scan: str | Path,
    out: str | Path,
    *,
    target: str | None = None,
    layer: str | None = None,
    space: str | None = None,
    overwrite: bool = False,
) -> CamResult:
    """Write where the model finds evidence for the class `target`, by default the predicted one.

    With `layer` it is that layer's Grad-CAM, for which a user's own `space` must be named.
    """
    opened = Bundle.open(Path(bundle))
    if opened.manifest["task"] != "ct":
        raise Nas3dError(f"{bundle} is not a CT bundle, so it has no class activation maps")
    model = CtModel(opened, None, None)
    if target is not None and target not in model.classes:
        raise Nas3dError(f"unknown class '{target}'; the classes are {', '.join(model.classes)}")
    if not Path(scan).is_dir():
        protect(scan_files(scan), [Path(out, name) for name in FILES])
    check_free(Path(out), FILES, overwrite)
    found = model(scan)
    if not found.scan.header.modality and Path(out).resolve().is_relative_to(Path(scan).resolve()):
        raise Nas3dError(
            f"in {scan}, maps would be taken for part of the scan: choose another --out"
        )
    name = target or found.prediction
    index = model.classes.index(name)
    if layer is None:
        coarse = faithful_map(model, found.volume[0, 0], index)
    else:
        with needing_extra("Grad-CAM"):
            from nas3d.ct.cam.grad_cam import grad_cam, rebuild
        network = rebuild(model, space)
        coarse = EvidenceMap(
            *grad_cam(network, found.volume, index, layer, model.mirrored), "grad-cam"
        )
    summary = write_cam(model, found, name, coarse, Path(out), overwrite)
    if not summary["positive_evidence"]:
        log.warning("the map holds no positive evidence for '%s', so it is all zeros", name)
    return {"out": str(out), **summary}
