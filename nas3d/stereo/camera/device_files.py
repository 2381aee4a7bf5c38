"""Calibrations as devices and data sets come with them: ZED, OAK, KITTI and Middlebury."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from nas3d.errors import Nas3dError
from nas3d.stereo.camera.assembly import (
    METRES,
    as_rotation,
    camera_matrix,
    from_pose,
    from_projections,
    from_transform,
    image_size,
)
from nas3d.stereo.camera.calibration import Calibration, Lens
from nas3d.stereo.camera.fields import Fields

_ZED_SIZES = {
    "2K": (1242, 2208), "FHD": (1080, 1920), "HD": (720, 1280), "VGA": (376, 672),
    "FHD1200": (1200, 1920), "SVGA": (600, 960),
}  # fmt: skip


def middlebury(fields: Fields) -> Calibration:
    left = fields.camera(["cam0"])
    right = left.copy()
    right[0, 2] += fields.numbers(["doffs"], 1)[0]
    baseline = fields.numbers(["baseline"], 1)[0] * METRES["mm"]
    return Calibration(fields.source, baseline, image_size(fields, left), projections=(left, right))


def kitti(fields: Fields) -> Calibration:
    """The colour cameras."""
    return from_projections(fields, *(fields.camera([f"P{n}", f"P_rect_0{n}"], 4) for n in (2, 3)))


def stereodemo(fields: Fields) -> Calibration:
    """Of rectified views."""
    left, right = (
        camera_matrix(fields.source, [fields.number(name) for name in ("fx", "fy", centre, "cy")])
        for centre in ("cx0", "cx1")
    )
    baseline, size = fields.number("baseline_meters"), image_size(fields, left)
    return Calibration(fields.source, baseline, size, projections=(left, right))


def is_zed(fields: Fields) -> bool:
    return bool(fields.find(*(f"LEFT_CAM_{mode}" for mode in _ZED_SIZES)))


def zed(fields: Fields) -> Calibration:
    """It has one calibration for each of the camera's sizes."""
    stereo, found = fields.section("STEREO"), []
    for mode in (mode for mode in _ZED_SIZES if fields.find(f"LEFT_CAM_{mode}")):
        lenses = []
        for camera in (fields.section(f"{side}_CAM_{mode}") for side in ("LEFT", "RIGHT")):
            values = [camera.number(name) for name in ("fx", "fy", "cx", "cy")]
            distortion = [camera.number(name, 0) for name in ("k1", "k2", "p1", "p2", "k3")]
            lenses.append(Lens(camera_matrix(camera.source, values), np.array(distortion), False))
        angles = np.array([stereo.number(f"{axis}_{mode}", 0) for axis in ("RX", "CV", "RZ")])
        offsets = [stereo.number(f"{a}_{mode}", stereo.number(a, 0)) for a in ("TY", "TZ")]
        shift = np.array([-stereo.number("Baseline"), *offsets]) * METRES["mm"]
        made = from_pose(fields, lenses, as_rotation(fields, "RX, CV and RZ", angles), shift)
        found.append(replace(made, size=_ZED_SIZES[mode]))
    return replace(found[0], other_sizes=tuple(found[1:]))


def oak(fields: Fields) -> Calibration:
    """The EEPROM's JSON. Each camera has its pose, in centimetres, against the next of a chain."""
    try:
        cameras = {
            int(socket): Fields(f"{fields.source}, camera {socket},", dict(values))
            for socket, values in fields.values["cameradata"]
        }
    except (TypeError, ValueError) as error:
        raise Nas3dError(f"{fields.source}: cameraData must list sockets and cameras") from error
    pair = fields.section("stereoRectificationData")
    sockets = [int(pair.number(f"{side}CameraSocket")) for side in ("left", "right")]
    if not set(sockets) <= set(cameras):
        raise Nas3dError(f"{fields.source} has no stereo pair of cameras")

    def to_end_of_chain(socket: int) -> np.ndarray:
        transform = np.eye(4)
        for _ in cameras:
            link = cameras[socket].section("extrinsics")
            if (socket := int(link.number("toCameraSocket"))) not in cameras:
                break
            step = np.eye(4)
            step[:3, :3] = as_rotation(link, "rotationMatrix", link.numbers(["rotationMatrix"], 9))
            step[:3, 3] = [link.section("translation").number(x) * METRES["cm"] for x in "xyz"]
            transform = step @ transform
        return transform

    lenses = []
    for camera in map(cameras.__getitem__, sockets):
        fisheye, values = (
            camera.number("cameraType", 0) == 1,
            camera.numbers(["distortionCoeff"], 14),
        )
        lenses.append(
            Lens(camera.camera(["intrinsicMatrix"]), values[:4] if fisheye else values, fisheye)
        )
    transform = np.linalg.inv(to_end_of_chain(sockets[1])) @ to_end_of_chain(sockets[0])
    whole = from_transform(Fields(fields.source, cameras[sockets[0]].values), lenses, transform)
    if whole.size != (800, 1280):
        return whole
    # That sensor's other modes: binned, and with 40 rows cut from the top and the bottom.
    cut = whole.transformed(np.array([[1, 0, 0], [0, 1, -40], [0, 0, 1]]), (720, 1280))
    return replace(whole, other_sizes=(whole.resized(400, 640), cut))
