"""Bags, and the node on real rclpy, with discovery off."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import shifted_pair
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

import nas3d
from nas3d import Nas3dError
from nas3d.stereo.camera import bags
from nas3d.stereo.camera.messages import image_pixels

LENS = np.array([[400.0, 0, 80], [0, 400, 48], [0, 0, 1]])


def frames():
    """Four good ones; one swapped, one blank and one with no right view; and two more good ones."""
    pairs = [shifted_pair(96, 160, 6 + n, n) for n in range(9)]
    pairs[4], pairs[5], pairs[6] = pairs[4][::-1], [pairs[5][0] * 0] * 2, pairs[6][:1]
    return pairs


def record(path):
    old = path.suffix == ".bag"
    store = get_typestore(Stores.ROS1_NOETIC if old else Stores.LATEST)
    plugin = rosbag2.StoragePlugin.MCAP if path.name == "mcap" else rosbag2.StoragePlugin.SQLITE3
    writer = rosbag1.Writer(path) if old else rosbag2.Writer(path, version=8, storage_plugin=plugin)
    links = {}

    def made(kind, *values, **named):
        return store.types[kind](*values, **named)

    def write(topic, kind, number, side, *values):
        stamp = made("builtin_interfaces/msg/Time", 100 + number, 1000 * side)
        header = made("std_msgs/msg/Header", *[number] * old, stamp, "camera")
        if topic not in links:
            links[topic] = writer.add_connection(topic, kind, typestore=store)
        serialize = store.serialize_ros1 if old else store.serialize_cdr
        writer.write(links[topic], 10 * number + side, serialize(made(kind, header, *values), kind))

    with writer:
        for number, views in enumerate(frames()):
            for side, view in enumerate(views):
                prefix = f"/stereo/{('left', 'right')[side]}"
                projection = np.hstack([LENS, [[-20.0 * side], [0], [0]]]).ravel()
                lens = "plumb_bob", np.zeros(5), LENS.ravel(), np.eye(3).ravel(), projection
                region = made("sensor_msgs/msg/RegionOfInterest", 0, 0, 0, 0, False)
                info = 96, 160, *lens, 0, 0, region
                write(f"{prefix}/camera_info", "sensor_msgs/msg/CameraInfo", number, side, *info)
                image = 96, 160, "bgr8", 0, 480, view[..., ::-1].ravel()
                write(f"{prefix}/image_raw", "sensor_msgs/msg/Image", number, side, *image)
    return path


@pytest.mark.parametrize("name", ["old.bag", "sqlite", "mcap"])
def test_a_bag_gives_its_frames_paired_by_time_and_its_calibration(bundle, tmp_path, name):
    bag = record(tmp_path / name)
    found = dict(nas3d.load(bundle, calib=bag).stream([*bag.glob("*.mcap")] or [bag]))
    assert list(found) == [str((100 + n) * 10**9) for n in (0, 1, 2, 3, 4, 5, 7, 8)]
    assert [bool(each.problem) for each in found.values()] == [0, 0, 0, 0, 1, 1, 0, 0]
    assert np.nanmedian(found[str(108 * 10**9)].depth) == pytest.approx(20 / 14, rel=0.03)
    with pytest.raises(Nas3dError, match=r"/stereo/right/image_raw: name the left"):
        nas3d.load(bundle).stream([f"{bag}#/a", f"{bag}#/b"])


@pytest.mark.parametrize(
    ("encoding", "row", "expected"),
    [
        ("rgba8", [1, 2, 3, 4], [1, 2, 3]),
        ("mono16", [1, 2], [258]),
        ("bayer_rggb8", None, [200, 100, 50]),
    ],
)
def test_image_encodings(encoding, row, expected):
    rows = np.tile(row, (4, 4)) if row else np.tile([[200, 100], [100, 50]], (2, 2))
    padded = np.pad(rows, ((0, 0), (0, 2))).astype(np.uint8)
    sizes = {"height": 4, "width": 4, "step": padded.shape[1], "is_bigendian": 1}
    message = SimpleNamespace(encoding=encoding, data=padded.tobytes(), **sizes)
    assert image_pixels(message)[1, 1].tolist() == expected


def test_a_bag_through_the_node_gives_predicts_depth_and_survives_bad_frames(
    bundle, tmp_path, monkeypatch
):
    monkeypatch.setenv("ROS_AUTOMATIC_DISCOVERY_RANGE", "OFF")
    monkeypatch.setenv("ROS_LOG_DIR", str(tmp_path))
    rclpy = pytest.importorskip("rclpy")
    from diagnostic_msgs.msg import DiagnosticArray
    from rclpy.serialization import deserialize_message
    from sensor_msgs.msg import CameraInfo, Image, PointCloud2
    from stereo_msgs.msg import DisparityImage

    from nas3d.stereo.ros.node import StereoNode

    bag = record(tmp_path / "bag")
    expected = [found for _, found in nas3d.load(bundle, calib=bag, max_depth=3).stream([bag])]
    rclpy.init(args=["test", "--ros-args", "-r", "__ns:=/stereo"])
    node = StereoNode(nas3d.load(bundle, max_depth=3))
    kinds = {"depth/image": Image, "disparity": DisparityImage, "points2": PointCloud2}
    kinds |= {"depth/camera_info": CameraInfo, "/diagnostics": DiagnosticArray}
    heard = {topic: [] for topic in kinds}
    for topic, kind in kinds.items():
        node.create_subscription(kind, topic, heard[topic].append, 10)

    def spin_until(done):
        deadline = time.monotonic() + 60
        while not done():
            assert time.monotonic() < deadline
            rclpy.spin_once(node, timeout_sec=0.02)

    try:
        with bags.open_bag(bag) as reader:
            types = {t: Image if "image" in t else CameraInfo for t in reader.topics}
            outlets = {topic: node.create_publisher(types[topic], topic, 10) for topic in types}
            spin_until(lambda: all(o.get_subscription_count() for o in outlets.values()))
            count = 0
            for link, _, data in reader.messages():
                outlets[link.topic].publish(
                    message := deserialize_message(bytes(data), types[link.topic])
                )
                if "info" in link.topic:
                    spin_until(lambda message=message: message in node._infos)
                count += link.topic == "/stereo/right/image_raw"
                spin_until(
                    lambda count=count: all(len(heard[t]) >= count for t in kinds if t[0] != "/")
                )
        heard["/diagnostics"].clear()
        spin_until(lambda: any(r.status[0].values[0].value == "8" for r in heard["/diagnostics"]))
    finally:
        node.destroy_node()
        rclpy.shutdown()

    assert [m.header.stamp.sec - 100 for m in heard["depth/image"]] == [0, 1, 2, 3, 4, 5, 7, 8]
    depths = [np.frombuffer(m.data, "f").reshape(96, 160) for m in heard["depth/image"]]
    for depth, found in zip(depths, expected, strict=True):
        np.testing.assert_array_equal(np.where(np.isfinite(depth), depth, np.nan), found.depth)
    assert np.isposinf(depths[0]).mean() > 0.8 and np.isnan(depths[4]).all()
    disparity, points = heard["disparity"][-1], np.frombuffer(heard["points2"][-1].data, "f")
    shift = np.median(np.frombuffer(disparity.image.data, "f"))
    assert disparity.f * disparity.t / shift == pytest.approx(np.nanmedian(points[2::4]), 0.01)
    assert list(heard["depth/camera_info"][-1].k) == LENS.ravel().tolist()
    health = {item.key: item.value for item in heard["/diagnostics"][-1].status[0].values}
    assert (health["without_depth"], health["unpaired"]) == ("2", "1")
