"""A prediction as ROS messages, by REP 117 and REP 118."""

from __future__ import annotations

import array
from typing import Any

import cv2
import numpy as np
from sensor_msgs.msg import CameraInfo, Image, PointCloud2, PointField
from stereo_msgs.msg import DisparityImage

from nas3d.stereo.prediction import Prediction


def _data(values: np.ndarray) -> array.array:
    """rclpy takes this type as it is, and checks any other byte by byte."""
    return array.array("B", values.tobytes())


def _float_image(header: Any, values: np.ndarray) -> Image:
    height, width = values.shape
    return Image(
        header=header,
        height=height,
        width=width,
        encoding="32FC1",
        step=4 * width,
        data=_data(values),
    )


def depth_image(header: Any, found: Prediction, reach: float) -> Image:
    """Metres. NaN is unknown, +inf too far, and -inf nearer than the `reach` in pixels."""
    depth, sure = found.depth.copy(), found.confident
    np.copyto(depth, np.inf, where=sure & ~found.trusted)
    np.copyto(depth, -np.inf, where=sure & (found.disparity >= reach))
    return _float_image(header, depth)


def disparity_image(header: Any, found: Prediction, reach: float) -> DisparityImage:
    """Depth is f * t / disparity. A pixel that is not trusted is below `min_disparity`."""
    camera = found.calibrated.intrinsics()
    offset = camera["offset_px"]
    values = np.where(found.confident, found.disparity + np.float32(offset), np.float32(offset - 1))
    message = DisparityImage(header=header, image=_float_image(header, values), delta_d=1 / 16)
    message.f, message.t = camera["fx"], camera["baseline_m"]
    message.min_disparity, message.max_disparity = offset, reach + offset
    message.valid_window.height, message.valid_window.width = values.shape
    return message


def camera_info(header: Any, found: Prediction, _: float) -> CameraInfo:
    """Of the rectified left camera, which the other messages are in."""
    (height, width), matrix = found.disparity.shape, found.calibrated.projections[0][:, :3]
    message = CameraInfo(header=header, height=height, width=width, distortion_model="plumb_bob")
    message.d, message.k, message.r = [0.0] * 5, matrix.ravel(), np.eye(3).ravel()
    message.p = np.pad(matrix, ((0, 0), (0, 1))).ravel()
    return message


def point_cloud(header: Any, found: Prediction, _: float) -> PointCloud2:
    """One point for each pixel, NaN where there is no depth."""
    height, width = found.disparity.shape
    colours = cv2.cvtColor(found.left.astype(np.uint8, copy=False), cv2.COLOR_RGB2BGRA)
    points = cv2.merge(
        [*found.calibrated.coordinates(found.depth), colours.view(np.float32)[..., 0]]
    )
    fields = [
        PointField(name=name, offset=4 * place, datatype=PointField.FLOAT32, count=1)
        for place, name in enumerate(("x", "y", "z", "rgb"))
    ]
    sizes = {"height": height, "width": width, "point_step": 16, "row_step": 16 * width}
    return PointCloud2(header=header, fields=fields, is_dense=False, data=_data(points), **sizes)
