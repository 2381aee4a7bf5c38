"""Calibrations as programs write them: ROS, OpenCV, Kalibr and its kin, and ORB-SLAM."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nas3d.errors import Nas3dError
from nas3d.stereo.camera.assembly import (
    METRES,
    as_rotation,
    as_transform,
    camera_matrix,
    from_pose,
    from_projections,
    from_transform,
    image_size,
    read_lens,
)
from nas3d.stereo.camera.calibration import Calibration, Lens
from nas3d.stereo.camera.fields import Fields

PROJECTION = ("projection_matrix", "P")
# A camera's pose against a body or IMU, and whether it takes the camera's points to the body.
BODY_POSES = {
    "T_BS": True,
    "T_imu_cam": True,
    "T_body_cam": True,
    "T_B_C": True,
    "T_cam_imu": False,
    "T_cam_body": False,
}
log = logging.getLogger("nas3d")


def ros(files: list[Fields]) -> Calibration:
    if len(files) != 2:
        raise Nas3dError(f"{files[0].source} is one ROS camera: give --calib twice, for both")
    files = sorted(files, key=lambda file: -file.camera(PROJECTION, 4)[0, 3])
    left, right = (
        read_lens(file, file.camera(["camera_matrix", "K"]), ["distortion_coefficients", "D"])
        for file in files
    )
    turns = [
        as_rotation(file, "rectification_matrix", file.numbers(["rectification_matrix", "R"], 9))
        for file in files
    ]
    both = Fields(" with ".join(file.source for file in files), files[0].values)
    found = from_projections(both, *(file.camera(PROJECTION, 4) for file in files))
    return replace(found, lenses=(left, right), turns=(turns[0], turns[1]))


def opencv_names(part: str, camera: int) -> list[str]:
    """OpenCV fixes no names, and these are the usual ones."""
    stems = {
        "matrix": ("M", "K", "camera_matrix", "mtx", "intrinsic", "intrinsics", "intrinsic_matrix"),
        "distortion": (
            "D",
            "dist_coeffs",
            "dist_coeff",
            "distortion_coeffs",
            "distortion_coefficients",
            "distortion",
            "dist",
        ),
    }.get(part, (part,))
    side = ("left", "right")[camera]
    forms = (
        f"{{}}{camera + 1}",
        f"{{}}_{side}",
        f"{side}_{{}}",
        f"{{}}_{side[0]}",
        f"{side[0]}_{{}}",
    )
    return [form.format(stem) for stem in stems for form in forms]


def opencv(fields: Fields, metres: float | None) -> Calibration:
    lenses = [
        read_lens(
            fields,
            fields.camera(opencv_names("matrix", camera)),
            opencv_names("distortion", camera),
        )
        for camera in (0, 1)
    ]
    if all(fields.find(*opencv_names(part, camera)) for part in "RP" for camera in (0, 1)):
        found = from_projections(
            fields, *(fields.camera(opencv_names("P", camera), 4) for camera in (0, 1))
        )
        left, right = (
            as_rotation(fields, f"R{n + 1}", fields.numbers(opencv_names("R", n), 9))
            for n in (0, 1)
        )
        found = replace(found, lenses=(lenses[0], lenses[1]), turns=(left, right))
    else:
        rotation = as_rotation(
            fields, "R", fields.numbers(["R", "rotation", "rot", "rotation_matrix"], 3, 9)
        )
        found = from_pose(
            fields,
            lenses,
            rotation,
            fields.numbers(["T", "translation", "trans", "translation_vector"], 3),
        )
    if metres or found.baseline_m <= 0:
        return found
    # OpenCV keeps the unit in which the board's squares were given, and does not write it down.
    length = found.baseline_m
    unit = fields.text("unit", "units") or ("m" if length < 1 else "mm" if length >= 40 else "")
    if unit not in METRES:
        raise Nas3dError(
            f"{fields.source} has a baseline of {length:g} in no known unit: say which, as in "
            f"--baseline {length:g}cm"
        )
    log.info(
        "%s: the baseline is read as %g %s; --baseline overrides it", fields.source, length, unit
    )
    return replace(found, baseline_m=length * METRES[unit])


def kalibr(source: str, cameras: Sequence[Fields]) -> Calibration:
    """The first two cameras of a chain, or of EuRoC's sensor.yaml files."""
    lenses = []
    for camera in cameras:
        if (model := camera.text("camera_model")) not in ("", "pinhole"):
            raise Nas3dError(f"{camera.source} has the camera_model {model}; it must be pinhole")
        matrix = camera_matrix(camera.source, camera.numbers(["intrinsics"], 4))
        lenses.append(read_lens(camera, matrix, ["distortion_coeffs", "distortion_coefficients"]))
    name = cameras[0].find(*BODY_POSES)
    if cameras[1].find("T_cn_cnm1") or name is None:
        transform = as_transform(cameras[1], "T_cn_cnm1")
    else:
        first, second = (as_transform(camera, name) for camera in cameras)
        inverse = np.linalg.inv
        transform = inverse(second) @ first if BODY_POSES[name] else second @ inverse(first)
    return from_transform(Fields(source, cameras[0].values), lenses, transform)


def orb_slam(fields: Fields) -> Calibration:
    first = "Camera1" if fields.find("Camera1.fx") else "Camera"
    fisheye = "kannala" in fields.text("Camera.type")

    def lens(camera: str) -> Lens:
        values = [fields.number(f"{camera}.{name}") for name in ("fx", "fy", "cx", "cy")]
        names = ("k1", "k2", "k3", "k4") if fisheye else ("k1", "k2", "p1", "p2", "k3")
        distortion = np.array([fields.number(f"{camera}.{name}", 0) for name in names])
        return Lens(camera_matrix(fields.source, values), distortion, fisheye)

    left = lens(first)
    if fields.text("Camera.type") != "rectified" and (pose := fields.find("Stereo.T_c1_c2", "Tlr")):
        transform = np.linalg.inv(as_transform(fields, pose))
        return from_transform(fields, [left, lens("Camera2")], transform)
    if fields.find("Stereo.b"):
        baseline = fields.number("Stereo.b")
    else:
        baseline = fields.number("Camera.bf") / left.matrix[0, 0]
    size = image_size(fields, left.matrix)
    return Calibration(fields.source, baseline, size, projections=(left.matrix, left.matrix))
