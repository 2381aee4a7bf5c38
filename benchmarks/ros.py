"""The ROS 2 node's time and memory, on loopback. It needs the extractions of stereo.py in FOLDER.

python benchmarks/ros.py FOLDER
"""

import os
import resource
from functools import partial
from pathlib import Path
from typing import Any

os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "OFF"

import cv2
import numpy as np
import rclpy
from common import run_parts, table
from sensor_msgs.msg import Image, PointCloud2

import nas3d
from nas3d.backends.timing import time_in_turn
from nas3d.stereo.datasets.bundled import motorcycle
from nas3d.stereo.model import VIEWS
from nas3d.stereo.ros.node import StereoNode

HEIGHT, WIDTH = 384, 768
OUTPUTS = {"depth/image": (Image, 2000), "points2": (PointCloud2, 100)}  # and so many frames


def node(folder: Path) -> None:
    model = nas3d.load(folder / "40ms", focal=700, baseline="12cm")
    images = [
        Image(height=HEIGHT, width=WIDTH, encoding="rgb8", step=3 * WIDTH, data=pixels.tobytes())
        for pixels in (cv2.resize(view, (WIDTH, HEIGHT)) for view in motorcycle()[:2])
    ]
    rclpy.init()
    running, rows = StereoNode(model), {}
    topics = [f"{name}/image_{'rect' if model.camera.rectified else 'raw'}" for name in VIEWS]
    outlets = [running.create_publisher(Image, topic, 1) for topic in topics]
    for topic, (kind, count) in OUTPUTS.items():
        heard: list[Any] = []
        listener = running.create_subscription(kind, topic, heard.append, 1, raw=True)
        times, memory = [], []
        for _ in range(count):
            while not heard:
                for outlet, image in zip(outlets, images, strict=True):
                    image.header.stamp.sec += 1
                    outlet.publish(image)
                for _ in range(4):
                    rclpy.spin_once(running, timeout_sec=0 if heard else 0.3)
            heard.clear()
            times.append(running.frame_ms)
            memory.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
        running.destroy_subscription(listener)
        graph = time_in_turn({"": partial(model.runner, model.runner.inputs)}, 60)[""].median_ms
        rows[f"{topic}, {count} frames"] = [
            graph,
            np.median(times),
            memory[count // 10],
            memory[-1],
        ]
    running.destroy_node()
    rclpy.shutdown()
    table(["Subscribed to", "Graph ms", "Node ms", "MB after a tenth", "MB at the end"], rows, 1)


if __name__ == "__main__":
    run_parts(__doc__, {"node": node})
