"""`nas3d.cam`. Imports torch only for Grad-CAM."""

from __future__ import annotations

import logging
from functools import partial
from pathlib import Path
from typing import TypedDict

from nas3d.artifacts.bundle import Bundle
from nas3d.artifacts.files import check_free, new_results, protect
from nas3d.artifacts.progress import progress
from nas3d.ct.cam.maps import FILES, CamSummary, faithful_map, write_cam
from nas3d.ct.cam.occlusion import EvidenceMap
from nas3d.ct.model import CtModel
from nas3d.ct.scans.discovery import each_scan
from nas3d.ct.scans.files import scan_files
from nas3d.errors import Nas3dError, needing_extra

log = logging.getLogger("nas3d")


class CamResult(CamSummary):
    out: str


class CamsResult(TypedDict):
    """Of a folder of scans. Each has a folder of its own in `out`."""

    out: str
    scans: list[CamResult]
    errors: list[str]
    """Why some have no map."""


def cam(
    bundle: str | Path,
    scan: str | Path,
    out: str | Path,
    *,
    target: str | None = None,
    layer: str | None = None,
    space: str | None = None,
    overwrite: bool = False,
) -> CamResult | CamsResult:
    """Write where the model finds evidence for the class `target`, by default the predicted one.

    `scan` may be a folder of scans. With `layer` it is that layer's Grad-CAM, for which a user's
    own `space` must be named.
    """
    opened = Bundle.open(Path(bundle))
    if opened.manifest["task"] != "ct":
        raise Nas3dError(f"{bundle} is not a CT bundle, so it has no class activation maps")
    model = CtModel(opened, None, None)
    if target is not None:
        model.place_of(target)
    explain = partial(_explain, model, target, layer, space, overwrite)
    if (scans := each_scan(scan)) == [scan]:
        return explain(scan, Path(out))
    folders = [Path(out, Path(each).relative_to(scan)) for each in scans]
    if Path(out).resolve().is_relative_to(Path(scan).resolve()):
        raise Nas3dError(f"in {scan}, maps would lie among the scans: choose another --out")
    for folder in folders:
        check_free(folder, FILES, overwrite)
    result = CamsResult(out=str(out), scans=[], errors=[])
    for each, folder in zip(
        progress("mapping scans", len(scans), items=scans), folders, strict=True
    ):
        try:
            result["scans"].append(explain(each, folder))
        except Nas3dError as error:
            result["errors"].append(str(error))
    if not result["scans"]:
        raise Nas3dError(result["errors"][0])
    return result


def _explain(
    model: CtModel,
    target: str | None,
    layer: str | None,
    space: str | None,
    overwrite: bool,
    scan: str | Path,
    out: Path,
) -> CamResult:
    if not Path(scan).is_dir():
        protect(scan_files(scan), [out / name for name in FILES])
    check_free(out, FILES, overwrite)
    found = model(scan)
    if not found.scan.header.modality and out.resolve().is_relative_to(Path(scan).resolve()):
        raise Nas3dError(
            f"in {scan}, maps would be taken for part of the scan: choose another --out"
        )
    name = target or model.likeliest(found)
    if layer is None:
        coarse = faithful_map(model, found, name)
    else:
        with needing_extra("Grad-CAM"):
            from nas3d.ct.cam.grad_cam import grad_cam, rebuild
        head, index = model.place_of(name)
        network, mirrored = rebuild(model, head, space), model.mirrored and head.family == "whole"
        coarse = EvidenceMap(*grad_cam(network, found.volume, index, layer, mirrored), "grad-cam")
    with new_results(out, FILES, overwrite) as draft:
        summary = write_cam(model, found, name, coarse, draft)
    if not summary["positive_evidence"]:
        log.warning("the map holds no positive evidence for '%s', so it is all zeros", name)
    return {"out": str(out), **summary}
