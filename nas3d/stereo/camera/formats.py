"""Calibrations as people have them: OpenCV, ROS, Kalibr, KITTI, Middlebury, or two numbers."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from nas3d.amounts import parse_amount
from nas3d.errors import Nas3dError
from nas3d.stereo.camera.calibration import Calibration, Lens
from nas3d.stereo.camera.fields import Fields

Files = str | Path | Sequence[str | Path] | None
_METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001}
_FISHEYE = ("fisheye", "equidistant", "kannala_brandt")
_PINHOLE = ("plumb_bob", "rational_polynomial", "radtan", "pinhole", "none")
_LENGTHS = (0, 4, 5, 8, 12, 14)
_PROJECTION = ("projection_matrix", "P")
log = logging.getLogger("nas3d")


def calibration_files(files: Files) -> list[Path]:
    return [Path(files)] if isinstance(files, str | Path) else list(map(Path, files or ()))


def read_calibration(
    files: Files,
    focal: float | str | None = None,
    baseline: str | None = None,
    rectified: bool = False,
) -> Calibration | None:
    """From one or two `files`, or else from a `focal` length. `baseline` overrides a file's.

    For views that are `rectified`, `focal` leaves only the baseline to the files.
    """
    paths = calibration_files(files)
    metres = (
        None if baseline is None else parse_amount(baseline, "baseline", _METRES, "12cm or 0.12m")
    )
    if not paths and focal is None and metres is None:
        return None
    pixels = (
        None if focal is None else parse_amount(focal, "focal", {"": 1, "px": 1}, "700, in pixels")
    )
    if not paths and pixels and metres:
        return Calibration("--focal", metres, focal=pixels)
    if not paths or (pixels and not rectified):
        raise Nas3dError("give --calib FILE, or both --focal and --baseline")
    found = _recognised([Fields.read(path) for path in paths], metres)
    if not (metres or found.baseline_m) > 0:
        raise Nas3dError(f"{found.source}: the baseline must be above 0, not {found.baseline_m:g}")
    if pixels:
        return Calibration("--focal", metres or found.baseline_m, focal=pixels)
    return replace(found, baseline_m=metres or found.baseline_m)


def _recognised(files: list[Fields], metres: float | None) -> Calibration:
    if files[0].find(*_PROJECTION):
        return _ros(files)
    merged = {name: value for file in files for name, value in file.values.items()}
    fields = Fields(" with ".join(file.source for file in files), merged)
    if fields.find("cam0", "cam1"):
        return _kalibr(fields) if dict in map(type, merged.values()) else _middlebury(fields)
    if fields.find("P_rect_02", "P_rect_03", "P0", "P3"):
        return _kitti(fields)
    if fields.find(*_named("matrix", 0), *_named("matrix", 1), "P1", "LEFT.P", "T"):
        return _opencv(fields, metres)
    raise Nas3dError(
        f"{fields.source} is not a stereo calibration from OpenCV, ROS, Kalibr, KITTI or Middlebury"
    )


def _size(fields: Fields) -> tuple[int, int] | None:
    if name := fields.find("S_rect_02", "resolution", "image_size", "size"):
        width, height = fields.numbers([name], 2)
    elif fields.find("image_width", "width", "LEFT.width", "image_height", "height"):
        width, height = (
            fields.numbers([f"image_{side}", side, f"LEFT.{side}"], 1)[0]
            for side in ("width", "height")
        )
    else:
        return None
    if min(width, height) < 1:
        raise Nas3dError(f"{fields.source}: the image size must be above 0")
    return round(height), round(width)


def _rectified(fields: Fields, left: np.ndarray, right: np.ndarray) -> Calibration:
    baseline = (left[0, 3] - right[0, 3]) / left[0, 0]
    return Calibration(fields.source, baseline, _size(fields), projections=(left, right))


def _middlebury(fields: Fields) -> Calibration:
    left = fields.camera(["cam0"])
    right = left.copy()
    right[0, 2] += fields.numbers(["doffs"], 1)[0]
    baseline = fields.numbers(["baseline"], 1)[0] * _METRES["mm"]
    return Calibration(fields.source, baseline, _size(fields), projections=(left, right))


def _kitti(fields: Fields) -> Calibration:
    """The colour cameras."""
    return _rectified(fields, *(fields.camera([f"P{n}", f"P_rect_0{n}"], 4) for n in (2, 3)))


def _lens(fields: Fields, matrix: np.ndarray, names: Sequence[str]) -> Lens:
    distortion = fields.numbers(names, *_LENGTHS)
    model = fields.text("distortion_model", "camera_type", "model")
    if not model and len(distortion) == 4 and distortion.any():
        raise Nas3dError(
            f"{fields.source}: four distortion coefficients may be of a pinhole or a fisheye: add "
            "the field distortion_model, with the value plumb_bob or fisheye"
        )
    if model not in ("", *_FISHEYE, *_PINHOLE) or (model in _FISHEYE and distortion[4:].any()):
        known = ", ".join(_PINHOLE + _FISHEYE)
        raise Nas3dError(
            f"{fields.source}: '{model}' with {len(distortion)} coefficients is not a lens model "
            f"that nas3d knows; those are {known}"
        )
    padded = np.pad(distortion, (0, max(0, 4 - len(distortion))))
    return Lens(matrix, padded[:4] if model in _FISHEYE else padded, model in _FISHEYE)


def _rotation(fields: Fields, name: str, values: np.ndarray) -> np.ndarray:
    matrix = cv2.Rodrigues(values)[0] if values.size == 3 else values.reshape(3, 3)
    if not np.allclose(matrix @ matrix.T, np.eye(3), atol=0.02) or np.linalg.det(matrix) < 0:
        raise Nas3dError(f"{fields.source}: {name} is not a rotation")
    return matrix


def _ros(files: list[Fields]) -> Calibration:
    if len(files) != 2:
        raise Nas3dError(f"{files[0].source} is one ROS camera: give --calib twice, for both")
    files = sorted(files, key=lambda file: -file.camera(_PROJECTION, 4)[0, 3])
    left, right = (
        _lens(file, file.camera(["camera_matrix", "K"]), ["distortion_coefficients", "D"])
        for file in files
    )
    turns = [
        _rotation(file, "rectification_matrix", file.numbers(["rectification_matrix", "R"], 9))
        for file in files
    ]
    both = Fields(" with ".join(file.source for file in files), files[0].values)
    found = _rectified(both, *(file.camera(_PROJECTION, 4) for file in files))
    return replace(found, lenses=(left, right), turns=(turns[0], turns[1]))


def _posed(
    fields: Fields, lenses: Sequence[Lens], rotation: np.ndarray, shift: np.ndarray
) -> Calibration:
    baseline = float(np.linalg.norm(shift))
    if baseline and np.abs(shift).argmax():
        raise Nas3dError(f"{fields.source}: the cameras are not side by side, as nas3d needs them")
    if shift[0] > 0:
        log.warning("in %s, the second camera is the left one: give its view first", fields.source)
        lenses, rotation, shift = lenses[::-1], rotation.T, -rotation.T @ shift
    if not baseline:
        raise Nas3dError(f"{fields.source}: the baseline must be above 0, not 0")
    pair = lenses[0], lenses[1]
    return Calibration(fields.source, baseline, _size(fields), lenses=pair, pose=(rotation, shift))


def _kalibr(fields: Fields) -> Calibration:
    cameras, lenses = [fields.section(name) for name in ("cam0", "cam1")], []
    for camera in cameras:
        if (model := camera.text("camera_model")) not in ("", "pinhole"):
            raise Nas3dError(f"{camera.source} has the camera_model {model}; it must be pinhole")
        fx, fy, cx, cy = camera.numbers(["intrinsics"], 4).tolist()
        matrix = Fields(camera.source, {"intrinsics": [fx, 0, cx, 0, fy, cy, 0, 0, 1]})
        lenses.append(_lens(camera, matrix.camera(["intrinsics"]), ["distortion_coeffs"]))
    pose = cameras[1].numbers(["T_cn_cnm1"], 16).reshape(4, 4)
    rotation = _rotation(fields, "T_cn_cnm1", pose[:3, :3])
    return _posed(Fields(fields.source, cameras[0].values), lenses, rotation, pose[:3, 3])


def _named(part: str, camera: int) -> list[str]:
    """OpenCV fixes no names, and these are the usual ones."""
    stems = {
        "matrix": ("M", "K", "camera_matrix", "mtx"),
        "distortion": ("D", "dist_coeffs", "distortion_coefficients", "distortion", "dist"),
    }.get(part, (part,))
    side = ("left", "right")[camera]
    forms = (f"{{}}{camera + 1}", f"{{}}_{side}", f"{side}_{{}}", f"{{}}_{side[0]}")
    return [form.format(stem) for stem in stems for form in forms]


def _opencv(fields: Fields, metres: float | None) -> Calibration:
    lenses = [
        _lens(fields, fields.camera(_named("matrix", camera)), _named("distortion", camera))
        for camera in (0, 1)
    ]
    if all(fields.find(*_named(part, camera)) for part in "RP" for camera in (0, 1)):
        found = _rectified(fields, *(fields.camera(_named("P", camera), 4) for camera in (0, 1)))
        left, right = (
            _rotation(fields, f"R{n + 1}", fields.numbers(_named("R", n), 9)) for n in (0, 1)
        )
        found = replace(found, lenses=(lenses[0], lenses[1]), turns=(left, right))
    else:
        rotation = _rotation(fields, "R", fields.numbers(["R", "rotation"], 3, 9))
        found = _posed(fields, lenses, rotation, fields.numbers(["T", "translation"], 3))
    if metres or found.baseline_m <= 0:
        return found
    # OpenCV keeps the unit in which the board's squares were given, and does not write it down.
    length = found.baseline_m
    unit = fields.text("unit", "units") or ("m" if length < 1 else "mm" if length >= 40 else "")
    if unit not in _METRES:
        raise Nas3dError(
            f"{fields.source} has a baseline of {length:g} in no known unit: say which, as in "
            f"--baseline {length:g}cm"
        )
    log.info(
        "%s: the baseline is read as %g %s; --baseline overrides it", fields.source, length, unit
    )
    return replace(found, baseline_m=length * _METRES[unit])
