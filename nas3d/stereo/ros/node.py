"""`nas3d ros`: a node that stands in for stereo_image_proc."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from nas3d.errors import Nas3dError, NotInstalled
from nas3d.stereo.camera.formats import read_calibration
from nas3d.stereo.camera.messages import Pairing, image_pixels, stamp_ns
from nas3d.stereo.model import VIEWS, StereoModel

try:
    import rclpy
    from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
    from rclpy.executors import ExternalShutdownException
    from rclpy.node import Node
    from rclpy.qos import qos_profile_sensor_data
    from sensor_msgs.msg import CameraInfo, Image, PointCloud2
    from stereo_msgs.msg import DisparityImage

    from nas3d.stereo.ros import outputs
except ImportError as error:
    raise NotInstalled(f"the node needs ROS 2 ({error}): source its setup file first") from error

_OUTPUTS = {
    "disparity": (DisparityImage, outputs.disparity_image),
    "depth/image": (Image, outputs.depth_image),
    "depth/camera_info": (CameraInfo, outputs.camera_info),
    "points2": (PointCloud2, outputs.point_cloud),
}
_SILENCE_SECONDS = 2.0


class StereoNode(Node):
    """Its callbacks only keep the newest pair. A thread of its own runs the network."""

    def __init__(self, model: StereoModel) -> None:
        super().__init__("nas3d")
        self._model, self._pairing = model, Pairing[Any]()
        self._fixed_calibration = model.camera.calibration is not None
        self._infos: list[Any] = [None, None]
        self._lenses: object = None
        self._newest: tuple[Any, Any] | None = None
        self._arrived, self._stopping = threading.Condition(), False
        self._counts = Counter[str](frames=0, late=0, without_depth=0)
        self._problem, self._done_at, self.frame_ms = "", -_SILENCE_SECONDS, 0.0

        self._outlets = {
            self.create_publisher(kind, topic, 1): make for topic, (kind, make) in _OUTPUTS.items()
        }
        image = "image_rect" if model.camera.rectified else "image_raw"
        for side, name in enumerate(VIEWS):
            on_image, on_info = partial(self._on_image, side), partial(self._on_info, side)
            self.create_subscription(Image, f"{name}/{image}", on_image, qos_profile_sensor_data)
            self.create_subscription(
                CameraInfo, f"{name}/camera_info", on_info, qos_profile_sensor_data
            )
        self._health = self.create_publisher(DiagnosticArray, "/diagnostics", 1)
        self.create_timer(1.0, self._publish_health)
        self._worker = threading.Thread(target=self._work, daemon=True)
        self._worker.start()

    def destroy_node(self) -> None:
        with self._arrived:
            self._stopping = True
            self._arrived.notify()
        self._worker.join()
        super().destroy_node()

    def _on_info(self, side: int, message: Any) -> None:
        self._infos[side] = message

    def _on_image(self, side: int, message: Any) -> None:
        if pair := self._pairing.add(side, stamp_ns(message), message):
            with self._arrived:
                self._counts["late"] += self._newest is not None
                self._newest = pair
                self._arrived.notify()

    def _work(self) -> None:
        while True:
            with self._arrived:
                self._arrived.wait_for(lambda: self._newest or self._stopping)
                pair, self._newest = self._newest, None
            if pair is None or self._stopping:
                return
            start = time.monotonic()
            try:
                problem = self._publish(*pair)
            except Exception as error:  # the robot must hear of it, and the next frame may be fine
                problem = str(error) or repr(error)
            if problem and problem != self._problem:
                self.get_logger().warning(f"no depth: {problem}")
            self._counts.update(frames=1, without_depth=bool(problem))
            self._problem, self._done_at = problem, time.monotonic()
            self.frame_ms = 1e3 * (self._done_at - start)

    def _publish(self, left: Any, right: Any) -> str:
        """Returns why the frame has no depth, if it has none."""
        model = self._model
        try:
            self._calibrate()
            found = model(image_pixels(left), image_pixels(right))
        except Nas3dError as error:
            found = model.without_depth(str(error))
        if found.rig is not None:
            reach = model.max_disparity / model.shrink
            for outlet, make in self._outlets.items():
                if outlet.get_subscription_count():
                    outlet.publish(make(left.header, found, reach))
        return found.problem or ""

    def _calibrate(self) -> None:
        if self._fixed_calibration:
            return
        if None in (infos := list(self._infos)):
            raise Nas3dError("left/camera_info and right/camera_info have not both arrived")
        lenses = [(i.width, i.height, i.distortion_model, *i.k, *i.d, *i.r, *i.p) for i in infos]
        if lenses != self._lenses:
            self._model.camera.recalibrate(read_calibration(infos))
            self._lenses = lenses

    def _publish_health(self) -> None:
        level, message = DiagnosticStatus.OK, "ok"
        if time.monotonic() - self._done_at > _SILENCE_SECONDS:
            level, message = DiagnosticStatus.ERROR, "no pairs of images arrive"
        elif self._problem:
            level, message = DiagnosticStatus.ERROR, self._problem
        values = {
            **self._counts,
            "unpaired": self._pairing.unpaired,
            "frame_ms": f"{self.frame_ms:.1f}",
        }
        status = DiagnosticStatus(
            level=level, message=message, name=self.get_fully_qualified_name()
        )
        status.hardware_id = self._model.target.device
        status.values = [KeyValue(key=key, value=str(value)) for key, value in values.items()]
        report = DiagnosticArray(status=[status])
        report.header.stamp = self.get_clock().now().to_msg()
        self._health.publish(report)


def run_node(model: StereoModel, ros_args: Sequence[str]) -> None:
    if not isinstance(model, StereoModel):
        raise Nas3dError(f"{model.bundle.folder} is not a stereo bundle")
    rclpy.init(args=["nas3d", *ros_args])
    node = StereoNode(model)
    try:
        with suppress(KeyboardInterrupt, ExternalShutdownException):
            rclpy.spin(node)
    finally:
        node.destroy_node()
        rclpy.try_shutdown()
