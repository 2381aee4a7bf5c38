"""Calibrations as devices and other programs write them."""

import gzip
import json
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import yaml
from test_calibration import SIZE, D, K, R, T, files, opencv, written

import nas3d
from nas3d import Nas3dError
from nas3d.stereo.camera.camera import Camera
from nas3d.stereo.camera.check import _matches
from nas3d.stereo.camera.formats import read_calibration
from nas3d.stereo.images import read_views

LENS = D["plumb_bob"]
MATRICES = {"M1": K[0], "D1": LENS, "M2": K[1], "D2": LENS, "R": R, "T": T}
POSE = np.block([[R, T[:, None]], [np.zeros(3), 1]])
BODY = np.block([[cv2.Rodrigues(np.array([1.0, 2, 0.5]))[0], np.ones((3, 1))], [np.zeros(3), 1]])


def intrinsics(n):
    return dict(zip(("fx", "fy", "cx", "cy"), K[n].ravel()[[0, 4, 2, 5]].tolist(), strict=True))


def distortion():
    return dict(zip(("k1", "k2", "p1", "p2", "k3"), LENS.tolist(), strict=True))


def chain(name, poses):
    return [
        {"intrinsics": [*intrinsics(n).values()], "distortion_model": "radial-tangential"}
        | {"distortion_coefficients": LENS[:4].tolist(), "resolution": [640, 480]}
        | {name: poses[n].tolist()}
        for n in (0, 1)
    ]


def zed(folder):
    sections = {
        f"{side}_CAM_HD": intrinsics(n) | distortion() for n, side in enumerate(("LEFT", "RIGHT"))
    }
    angles = zip(("RX_HD", "CV_HD", "RZ_HD"), cv2.Rodrigues(R)[0].ravel(), strict=True)
    sections["STEREO"] = {"Baseline": 120, "TY": 4, "TZ": 2, **dict(angles)}
    lines = [
        [f"[{name}]", *(f"{k}={v}" for k, v in part.items())] for name, part in sections.items()
    ]
    return written(folder, "\n".join(line for part in lines for line in part), "SN1.conf")


def oak(folder):
    def camera(n, to):
        link = {"rotationMatrix": R.tolist(), "translation": dict(zip("xyz", 100 * T, strict=True))}
        lens = {"intrinsicMatrix": K[n].tolist(), "distortionCoeff": [*LENS, *[0] * 9]}
        return [
            n + 1,
            lens | {"width": 640, "height": 480, "extrinsics": link | {"toCameraSocket": to}},
        ]

    pair = {"leftCameraSocket": 1, "rightCameraSocket": 2}
    content = {"cameraData": [camera(1, -1), camera(0, 2)], "stereoRectificationData": pair}
    return written(folder, json.dumps(content), "calib.json")


def euroc(folder):
    for n, camera in enumerate(chain("T_BS", [BODY, BODY @ np.linalg.inv(POSE)])):
        (folder / f"mav0/cam{n}").mkdir(parents=True)
        (folder / f"mav0/cam{n}/sensor.yaml").write_text(yaml.dump(camera))
    return folder


def against_an_imu(folder):
    cameras = chain("T_cam_imu", [BODY, POSE @ BODY])
    return written(folder, yaml.dump({"cam0": cameras[0], "cam1": cameras[1]}), "chain.yaml")


def orb_slam(folder):
    lines = ["%YAML:1.0", 'Camera.type: "PinHole"', "Camera.width: 640", "Camera.height: 480"]
    for n in (0, 1):
        lines += [f"Camera{n + 1}.{k}: {v}" for k, v in (intrinsics(n) | distortion()).items()]
    lines += ["Stereo.T_c1_c2: !!opencv-matrix", "  rows: 4", "  cols: 4", "  dt: d"]
    return written(
        folder, "\n".join([*lines, f"  data:{np.linalg.inv(POSE).ravel().tolist()}"]), "o.yaml"
    )


def npz(folder):
    lenses = {"mtxL": K[0], "distL": LENS[None], "mtxR": K[1], "distR": LENS[None]}
    np.savez(
        folder / "c.npz", **lenses, R=R, T=T[:, None], notes=np.array([{}]), shape=(480, 640, 3)
    )
    return folder / "c.npz"


def packed(folder):
    storage = cv2.FileStorage(str(folder / "b.yml"), cv2.FILE_STORAGE_WRITE_BASE64)
    for name, value in (MATRICES | {"imageSize": np.array([640, 480], np.int32)}).items():
        storage.write(name, value)
    storage.release()
    (folder / "b.yml.gz").write_bytes(gzip.compress((folder / "b.yml").read_bytes()))
    return folder / "b.yml.gz"


def matrices(_):
    return MATRICES | {"ImageWidth": 640, "ImageHeight": 480}


@pytest.mark.parametrize(
    "write", [zed, oak, euroc, against_an_imu, orb_slam, npz, packed, matrices]
)
def test_every_programs_file_gives_the_same_rig(tmp_path, write):
    found = read_calibration(write(tmp_path))
    assert found.size == ((720, 1280) if write is zed else SIZE)
    np.testing.assert_allclose(found.pose[0], R, atol=1e-6)
    assert found.baseline_m == pytest.approx(np.linalg.norm(T))
    np.testing.assert_allclose(
        found.pose[1] / np.linalg.norm(found.pose[1]), T / found.baseline_m, atol=1e-6
    )
    for lens, matrix in zip(found.lenses, K, strict=True):
        np.testing.assert_allclose(lens.matrix, matrix)
        np.testing.assert_allclose(lens.distortion[:4], LENS[:4])


def test_orb_slams_rectified_settings(tmp_path):
    text = (
        "%YAML:1.0\nCamera.fx: 500\nCamera.fy: 500\nCamera.cx: 320\nCamera.cy: 240\nCamera.bf: 60"
    )
    assert read_calibration(written(tmp_path, text, "k.yaml")).rig(SIZE).depth(20) == pytest.approx(
        3
    )


def test_two_camera_info_messages_are_their_files(tmp_path):
    paths, messages = files(tmp_path, "ros"), []
    for content in (yaml.safe_load(path.read_text()) for path in paths):
        parts = (
            "camera_matrix",
            "distortion_coefficients",
            "rectification_matrix",
            "projection_matrix",
        )
        values = {letter: content[name]["data"] for letter, name in zip("kdrp", parts, strict=True)}
        messages.append(
            SimpleNamespace(width=640, height=480, distortion_model="plumb_bob", **values)
        )
    assert (
        read_calibration(messages).rig(SIZE).intrinsics()
        == read_calibration(paths).rig(SIZE).intrinsics()
    )


def test_a_rig_whose_first_camera_is_on_the_right_is_named(tmp_path, caplog):
    assert read_calibration(MATRICES | {"T": -T}).first_is_right
    assert "first camera is on the right" in caplog.text
    right = np.hstack([K[0], [[60], [0], [0]]])
    rectified = {"R1": np.eye(3), "R2": np.eye(3), "P1": K[0] @ np.eye(3, 4), "P2": right}
    with pytest.raises(Nas3dError, match="first camera is on the right"):
        read_calibration(opencv(tmp_path / "c.yml", **MATRICES, **rectified))


@pytest.mark.parametrize("text", ["a: [1,\nb: }", "<a><b></a>", "hello", "x: 1"])
def test_a_file_that_is_no_calibration_gets_the_list_of_forms(tmp_path, text):
    with pytest.raises(Nas3dError, match=r"c\.yaml is not a.*OpenCV.*ZED"):
        read_calibration(written(tmp_path, text, "c.yaml"))


def test_a_fisheye_can_keep_more_of_its_view(tmp_path):
    calibration = read_calibration(files(tmp_path, "yml", "fisheye"))
    usual, wide = (calibration.rig(SIZE, zoom=zoom) for zoom in (1, 0.5))
    assert wide.intrinsics()["fx"] == pytest.approx(usual.intrinsics()["fx"] / 2)
    assert wide.outside[0, 0] and not wide.outside[240, 320]
    assert (
        np.ptp(wide.source_pixels()[0, 240].clip(0, 639))
        == 639
        > np.ptp(usual.source_pixels()[0, 240])
    )


def test_the_real_devices_files_load(real_data):
    for name, size, baseline in (
        ("zed/zed-cam-sn-1010.conf", (376, 672), 0.12),
        ("zed/zed-cam-sn-1010.conf", (1080, 1920), 0.12),
        ("oak_d/calib.json", (400, 640), 0.0738),
        ("oak_d_stills/stereodemo_calibration.json", (480, 640), 0.075),
    ):
        rig = read_calibration(real_data / "rigs" / name).rig(size)
        assert rig.baseline_m == pytest.approx(baseline, abs=1e-4)
        assert 0.45 < rig.intrinsics()["cx"] / size[1] < 0.55


def test_real_raw_pairs_come_into_line(real_data):
    fisheye, frames = real_data / "rigs/fisheye", Camera().frames([real_data / "rigs/euroc"])
    pairs = [(real_data / "rigs/euroc", frame.views) for frame in frames]
    pairs.append((sorted(fisheye.glob("*.yaml")), read_views(*sorted(fisheye.glob("*.png")))))
    assert len(pairs) == 4
    for calib, views in pairs:
        moves = _matches(read_calibration(calib).rig((480, 752)).rectify(views))[1]
        assert np.median(abs(moves[:, 1])) < 0.5 and np.median(moves[:, 0]) < 0


def test_eurocs_first_frame_has_its_known_depth(real_data, shipped, tmp_path):
    arch = shipped.space.smallest() | {"resolution": 1}
    nas3d.extract(tmp_path, arch=arch, size="480x752", max_disparity=64)
    folder = real_data / "rigs/euroc/mav0"
    name, found = next(nas3d.load(tmp_path, calib=folder).stream([folder]))
    assert name == "1403715273262142976"
    assert np.nanmedian(found.depth[220:260, 356:396]) == pytest.approx(2.4, abs=0.2)
