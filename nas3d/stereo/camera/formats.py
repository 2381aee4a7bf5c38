"""Reads a calibration in whichever form it comes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nas3d.amounts import parse_amount
from nas3d.errors import Nas3dError
from nas3d.stereo.camera import bags, device_files, tool_files
from nas3d.stereo.camera.assembly import METRES
from nas3d.stereo.camera.calibration import Calibration
from nas3d.stereo.camera.fields import FORMS, Fields

Calib = str | Path | Mapping[str, Any] | Sequence[Any] | None
"""One or two files, a recording, a mapping of OpenCV's matrices, or two CameraInfo messages."""


def calibration_files(calib: Calib) -> list[Path]:
    return [Path(item) for item in _items(calib) if isinstance(item, str | Path)]


def _items(calib: Calib) -> list[Any]:
    return [calib] if isinstance(calib, str | Path | Mapping) else list(calib or ())


def read_calibration(
    calib: Calib,
    focal: float | str | None = None,
    baseline: str | None = None,
    rectified: bool = False,
    principal: str | Sequence[float] | None = None,
) -> Calibration | None:
    """From `calib`, or else from a `focal` length and a `principal` point (x, y), in pixels.

    `baseline` overrides a file's. For `rectified` views, `focal` leaves only the baseline to it.
    """
    metres = None if baseline is None else parse_amount(baseline, "baseline", METRES, "12cm")
    if principal is not None and focal is None:
        raise Nas3dError("--principal goes with --focal")
    if not (items := _items(calib)) and focal is None and metres is None:
        return None
    if (not items and (focal is None or not metres)) or (items and focal and not rectified):
        raise Nas3dError("give --calib FILE, or both --focal and --baseline")
    if items:
        found = _recognised([fields for item in items for fields in _fields(item)], metres)
        if not (metres := metres or found.baseline_m) > 0:
            raise Nas3dError(f"{found.source}: the baseline must be above 0, not {metres:g}")
        if focal is None:
            return replace(
                found,
                baseline_m=metres,
                other_sizes=tuple(replace(o, baseline_m=metres) for o in found.other_sizes),
            )
    assert metres
    pixels = parse_amount(focal, "focal", {"": 1, "px": 1}, "700, in pixels")
    centre = Fields("--principal", {"xy": principal}).numbers(["x,y"], 2) if principal else None
    return Calibration("--focal", metres, focal=pixels, principal=centre)


def _fields(item: Any) -> list[Fields]:
    if isinstance(item, Mapping):
        return [Fields.of("calib", item)]
    if not isinstance(item, str | Path):
        return [_camera_info("CameraInfo", item)]
    if bags.is_bag(path := Path(item)):
        return [_camera_info(str(path), message) for message in bags.camera_infos(path)]
    if path.is_dir():
        files = [next(path.glob(f"**/cam{n}/sensor.yaml"), None) for n in (0, 1)]
        if not (files[0] and files[1]):
            raise Nas3dError(f"{path} is a folder without cam0/sensor.yaml and cam1/sensor.yaml")
        return [Fields.read(files[0]), Fields.read(files[1])]
    return [Fields.read(path)]


def _camera_info(source: str, message: Any) -> Fields:
    """ROS 1 spells the matrices' names in capitals."""
    names = ("width", "height", "distortion_model", *"kdrpKDRP")
    return Fields.of(source, {n: getattr(message, n) for n in names if hasattr(message, n)})


def _recognised(files: list[Fields], metres: float | None) -> Calibration:
    if files[0].find(*tool_files.PROJECTION):
        return tool_files.ros(files)
    merged = {name: value for file in files for name, value in file.values.items()}
    fields = Fields(" with ".join(file.source for file in files), merged)
    if files[0].find("intrinsics") and files[0].find(*tool_files.BODY_POSES):
        if len(files) != 2:
            raise Nas3dError(f"{files[0].source} is one camera: give --calib twice, for both")
        return tool_files.kalibr(fields.source, files)
    if fields.find("cam0", "cam1"):
        if dict not in map(type, merged.values()):
            return device_files.middlebury(fields)
        return tool_files.kalibr(fields.source, [fields.section(f"cam{n}") for n in (0, 1)])
    if fields.find("P_rect_02", "P_rect_03", "P0", "P3"):
        return device_files.kitti(fields)
    if device_files.is_zed(fields):
        return device_files.zed(fields)
    if fields.find("cameraData"):
        return device_files.oak(fields)
    if fields.find("baseline_meters"):
        return device_files.stereodemo(fields)
    if fields.find("Camera.fx", "Camera1.fx") and not fields.find("LEFT.K"):
        return tool_files.orb_slam(fields)
    if fields.find(
        *(name for n in (0, 1) for name in tool_files.opencv_names("matrix", n)), "P1", "T"
    ):
        return tool_files.opencv(fields, metres)
    raise Nas3dError(f"{fields.source} is not a stereo calibration. {FORMS}")
