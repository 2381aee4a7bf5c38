"""The parts that calibration files share: sizes, lenses and poses."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence

import cv2
import numpy as np

from nas3d.errors import Nas3dError
from nas3d.stereo.camera.calibration import Calibration, Lens
from nas3d.stereo.camera.fields import Fields, plain

METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001}
_FISHEYE = ("fisheye", "equidistant", "equi", "kannalabrandt", "kannalabrandt8", "kb4")
_PINHOLE = ("plumbbob", "rationalpolynomial", "radtan", "radialtangential", "pinhole", "none")
_LENGTHS = (0, 4, 5, 8, 12, 14)
_OF_IMAGE = "(left|l)?(image|img|im|frame|cam|camera|calib|calibration|sensor)?"
log = logging.getLogger("nas3d")


def image_size(fields: Fields, matrix: np.ndarray) -> tuple[int, int] | None:
    """(height, width), however it is spelt. Of two bare numbers, `matrix` tells which is which."""

    def named(pattern: str) -> list[str]:
        return [name for name in fields.values if re.fullmatch(pattern, name)]

    both = named(f"srect02|{_OF_IMAGE}(size|resolution|shape|dims?|dimensions)(left|l|1)?")
    widths, heights = (
        named(f"{_OF_IMAGE}({side})(left|l|1)?") for side in ("width|w|cols", "height|h|rows")
    )
    if widths or heights:
        sides = [
            fields.numbers(names or [side], 1)[0]
            for names, side in ((widths, "width"), (heights, "height"))
        ]
    elif not both:
        return None
    elif isinstance(value := fields.values[both[0]], dict) and "data" not in value:
        return image_size(fields.section(both[0]), matrix)
    else:
        given = fields.numbers(both, 2, 3)[:2]
        sides = min(given, given[::-1], key=lambda x: np.abs(x / 2 - matrix[:2, 2]).sum()).tolist()
    if min(sides) < 1:
        raise Nas3dError(f"{fields.source}: the image size must be above 0")
    return round(sides[1]), round(sides[0])


def camera_matrix(source: str, values: Sequence[float] | np.ndarray) -> np.ndarray:
    """From fx, fy, cx and cy."""
    fx, fy, cx, cy = map(float, values)
    return Fields(source, {"intrinsics": [fx, 0, cx, 0, fy, cy, 0, 0, 1]}).camera(["intrinsics"])


def from_projections(fields: Fields, left: np.ndarray, right: np.ndarray) -> Calibration:
    if (baseline := (left[0, 3] - right[0, 3]) / left[0, 0]) < 0:
        raise Nas3dError(
            f"in {fields.source}, the first camera is on the right: exchange the cameras, and "
            "calibrate again"
        )
    return Calibration(fields.source, baseline, image_size(fields, left), projections=(left, right))


def read_lens(fields: Fields, matrix: np.ndarray, names: Sequence[str]) -> Lens:
    distortion = fields.numbers(names, *_LENGTHS)
    model = plain(fields.text("distortion_model", "camera_type", "model"))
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


def as_rotation(fields: Fields, name: str, values: np.ndarray) -> np.ndarray:
    matrix = cv2.Rodrigues(values)[0] if values.size == 3 else values.reshape(3, 3)
    if not np.allclose(matrix @ matrix.T, np.eye(3), atol=0.02) or np.linalg.det(matrix) < 0:
        raise Nas3dError(f"{fields.source}: {name} is not a rotation")
    return matrix


def as_transform(fields: Fields, name: str) -> np.ndarray:
    """4x4, from a field with all of its rows or the first three."""
    matrix = np.vstack([fields.numbers([name], 12, 16)[:12].reshape(3, 4), (0, 0, 0, 1)])
    as_rotation(fields, name, matrix[:3, :3])
    return matrix


def from_pose(
    fields: Fields, lenses: Sequence[Lens], rotation: np.ndarray, shift: np.ndarray
) -> Calibration:
    baseline = float(np.linalg.norm(shift))
    if baseline and np.abs(shift).argmax():
        raise Nas3dError(f"{fields.source}: the cameras are not side by side, as nas3d needs them")
    if swapped := bool(shift[0] > 0):
        log.warning(
            "in %s, the first camera is on the right: give the left view first", fields.source
        )
        lenses, rotation, shift = lenses[::-1], rotation.T, -rotation.T @ shift
    if not baseline:
        raise Nas3dError(f"{fields.source}: the baseline must be above 0, not 0")
    pair = lenses[0], lenses[1]
    size, pose = image_size(fields, pair[0].matrix), (rotation, shift)
    return Calibration(
        fields.source, baseline, size, lenses=pair, pose=pose, first_is_right=swapped
    )


def from_transform(fields: Fields, lenses: Sequence[Lens], transform: np.ndarray) -> Calibration:
    """`transform` takes points from the first camera's frame to the second's."""
    return from_pose(fields, lenses, transform[:3, :3], transform[:3, 3])
