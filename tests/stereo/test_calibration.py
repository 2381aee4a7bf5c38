"""Calibration files, rectification and depth."""

import json

import cv2
import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from nas3d import Nas3dError
from nas3d.stereo.camera.formats import read_calibration
from nas3d.stereo.datasets.pairs import Pair
from nas3d.stereo.prediction import Prediction
from nas3d.stereo.scenes.augment import rescaled

SIZE = (480, 640)
K = [np.array([[500.0 + n, 0, 322 - 6 * n], [0, 501, 238 + 5 * n], [0, 0, 1]]) for n in (0, 1)]
D = {"plumb_bob": np.array([-0.2, 0.05, 1e-3, -1e-3, 0]), "fisheye": np.array([0.05, -0.02, 0, 0])}
R, T = cv2.Rodrigues(np.array([0.02, -0.03, 0.01]))[0], np.array([-0.12, 0.004, 0.002])
MIDDLEBURY = (
    "cam0=[1000 0 320; 0 1000 240; 0 0 1]\ncam1=[1000 0 330; 0 1000 240; 0 0 1]\n"
    "doffs=10\nbaseline=100\nwidth=640\nheight=480\nndisp=64\n"
)
KITTI = "calib_time: 09-Jan-2012 13:57:47\n" + "".join(
    f"P{n}: 700 0 320 {x} 0 700 240 0 0 0 1 0\n" for n, x in enumerate((0, -380, 45, -333))
)


def opencv(path, **values):
    storage = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
    for name, value in values.items():
        storage.write(name, value)
    storage.release()
    return path


def files(folder, kind, model="plumb_bob"):
    lenses = {"M1": K[0], "D1": D[model], "M2": K[1], "D2": D[model], "distortion_model": model}
    *turns, left, right = cv2.stereoRectify(K[0], None, K[1], None, SIZE[::-1], R, T[:, None])[:4]
    if kind in ("yml", "xml", "json"):
        return [opencv(folder / f"stereo.{kind}", **lenses, R=R, T=1000 * T)]
    if kind == "two":
        rectified = {"R1": turns[0], "R2": turns[1], "P1": left, "P2": right}
        return [
            opencv(folder / "in.yml", **lenses),
            opencv(folder / "ex.yml", R=R, T=T, **rectified),
        ]
    if kind == "ros":
        contents = [
            {"image_width": 640, "image_height": 480, "distortion_model": model}
            | {
                name: {"rows": 3, "data": values.ravel().tolist()}
                for name, values in {
                    "camera_matrix": K[n],
                    "distortion_coefficients": D[model],
                    "rectification_matrix": turns[n],
                    "projection_matrix": (left, right)[n],
                }.items()
            }
            for n in (1, 0)
        ]
    else:
        cameras = [
            {
                "camera_model": "pinhole",
                "intrinsics": matrix.ravel()[[0, 4, 2, 5]].tolist(),
                "distortion_model": "equidistant" if model == "fisheye" else "radtan",
                "distortion_coeffs": D[model][:4].tolist(),
                "resolution": [640, 480],
            }
            for matrix in K
        ]
        pose = np.vstack([np.column_stack([R, T]), [0, 0, 0, 1]]).tolist()
        contents = [{"cam0": cameras[0], "cam1": cameras[1] | {"T_cn_cnm1": pose}}]
    for number, content in enumerate(contents):
        (folder / f"{number}.yaml").write_text(yaml.safe_dump(content))
    return [folder / f"{number}.yaml" for number in range(len(contents))]


def written(folder, text, name="calib.txt"):
    (folder / name).write_bytes(text.encode())
    return folder / name


@pytest.mark.parametrize("model", D)
@pytest.mark.parametrize("kind", ["yml", "xml", "json", "two", "ros", "kalibr"])
def test_a_point_seen_by_raw_cameras_comes_back_at_its_distance(tmp_path, kind, model):
    point, views = np.array([[[0.5, -0.3, 1.5]]]), []
    project = cv2.fisheye.projectPoints if model == "fisheye" else cv2.projectPoints
    for matrix, turn, shift in ((K[0], np.eye(3), np.zeros(3)), (K[1], R, T)):
        x, y = project(point, cv2.Rodrigues(turn)[0], shift, matrix, D[model])[0].ravel()
        rows, columns = np.indices(SIZE, np.float32)
        views.append(np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 8).astype(np.float32))
    rig = read_calibration(files(tmp_path, kind, model)).rig(SIZE)
    left, right = ((np.indices(SIZE) * v).sum((1, 2)) / v.sum() for v in rig.rectify(views))
    assert left[0] == pytest.approx(right[0], abs=0.1)
    keep = np.zeros(SIZE, bool)
    keep[tuple(left.round().astype(int))] = True
    found = rig.points(rig.depth(np.full(SIZE, left[1] - right[1])), keep)
    assert np.linalg.norm(found) == pytest.approx(np.linalg.norm(point), rel=0.005)


def test_a_calibration_for_another_size_is_refused_or_rescaled_on_request(tmp_path, caplog):
    text = "cam0=[1000 0 640; 0 1000 480; 0 0 1]\ndoffs=0\nbaseline=100\nwidth=1280\nheight=960"
    calibration = read_calibration(written(tmp_path, text))
    with pytest.raises(Nas3dError, match=r"960x1280.*480x640.*--resized"):
        calibration.rig(SIZE)
    assert calibration.rig(SIZE, resized=True).depth(25) == pytest.approx(2.0)
    with pytest.raises(Nas3dError, match=r"about 480x640, and these are 240x320"):
        read_calibration(written(tmp_path, KITTI)).rig((240, 320))


def test_only_the_width_scales_a_disparity():
    view = np.zeros((32, 64, 3), np.uint8)
    assert (rescaled(Pair(view, view, np.full((32, 64), 10.0)), 96, 128).disparity == 20).all()


@pytest.mark.parametrize(
    "text",
    [
        MIDDLEBURY,
        "\ufeffMy rig\r\n\r\n" + MIDDLEBURY.upper().replace("\n", " \r\n").replace("=", " = "),
    ],
)
def test_middleburys_offset_and_millimetres(tmp_path, text):
    assert read_calibration(written(tmp_path, text)).rig(SIZE).depth(40) == pytest.approx(2.0)


def test_kittis_colour_cameras_and_two_plain_numbers(tmp_path):
    assert read_calibration(written(tmp_path, KITTI)).rig(SIZE).depth(37.8) == pytest.approx(10)
    for baseline in ("12cm", "0.12 m", "120MM"):
        assert read_calibration(None, "700", baseline).rig(SIZE).depth(42) == pytest.approx(2)
    for focal, baseline in (("700", "0.12"), ("3.6mm", "12cm"), ("700", None), (None, "12cm")):
        with pytest.raises(Nas3dError, match=r"baseline|focal"):
            read_calibration(None, focal, baseline)


def test_no_baseline_is_an_error_and_no_parallax_is_no_point(tmp_path):
    with pytest.raises(Nas3dError, match="baseline must be above 0"):
        read_calibration(written(tmp_path, MIDDLEBURY.replace("baseline=100", "baseline=0")))
    rig = read_calibration(written(tmp_path, MIDDLEBURY.replace("doffs=10", "doffs=0"))).rig(SIZE)
    disparity = np.array([[0, -1, np.nan, 50, 50]], np.float32)
    colours = np.arange(15, dtype=np.uint8).reshape(1, 5, 3)
    prediction = Prediction(disparity, np.float32([[1, 1, 1, 1, 0.5]]), colours, rig)
    assert np.isnan(prediction.depth).tolist() == [[True, True, True, False, True]]
    prediction.save(tmp_path / "out", outputs=["cloud"])
    header, body = (tmp_path / "out/cloud.ply").read_bytes().split(b"end_header\n")
    assert b"element vertex 1\n" in header
    assert np.frombuffer(body[:12], "<f4") == pytest.approx([-0.634, -0.48, 2])
    assert list(body[12:]) == [9, 10, 11]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"T": None}, "stereo.yml lacks T"),
        ({"D2": None}, "lacks D2"),
        ({"M1": np.zeros((3, 3))}, "M1 is not a camera matrix"),
        ({"R": 2 * R}, "R is not a rotation"),
        ({"T": T[[1, 0, 2]]}, "not side by side"),
        ({"T": 100 * T}, "--baseline 12.0"),
        ({"D1": D["fisheye"]}, "pinhole or a fisheye"),
    ],
)
def test_a_missing_or_ambiguous_field_is_named(tmp_path, change, message):
    values = {"M1": K[0], "D1": D["plumb_bob"], "M2": K[1], "D2": D["plumb_bob"], "R": R, "T": T}
    given = {name: value for name, value in (values | change).items() if value is not None}
    with pytest.raises(Nas3dError, match=message):
        read_calibration(opencv(tmp_path / "stereo.yml", **given))


def test_one_ros_camera_or_a_middlebury_file_without_its_offset_is_named(tmp_path):
    with pytest.raises(Nas3dError, match="--calib twice"):
        read_calibration(files(tmp_path, "ros")[0])
    with pytest.raises(Nas3dError, match=r"calib\.txt lacks doffs"):
        read_calibration(written(tmp_path, MIDDLEBURY.replace("doffs", "x")))


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("a: " + "[" * 99_999, "deep.yaml"),
        ("a: &a [1, 1]\nb: [*a, *a]", "alias.yaml"),
        ("<a>" * 9999 + "</a>" * 9999, "deep.xml"),
        ("x" * 300_000, "large.txt"),
        (json.dumps([1]), "list.json"),
        ("", "empty.yaml"),
    ],
    ids=range(6),
)
def test_files_past_the_limits_are_refused(tmp_path, text, name):
    with pytest.raises(Nas3dError, match=name):
        read_calibration(written(tmp_path, text, name))


@settings(max_examples=400)
@given(
    kind=st.sampled_from(["yml", "xml", "two", "ros", "kalibr", "middlebury", "kitti"]),
    place=st.floats(0, 1),
    cut=st.integers(0, 30),
    junk=st.text("0123456789-.e:=[]{}<>, \nnaif", max_size=4),
)
def test_a_mangled_file_gives_a_rig_or_a_named_error(tmp_path_factory, kind, place, cut, junk):
    folder, plain = tmp_path_factory.mktemp("fuzz"), {"middlebury": MIDDLEBURY, "kitti": KITTI}
    paths = [written(folder, plain[kind])] if kind in plain else files(folder, kind)
    text = paths[-1].read_text()
    start = int(place * len(text))
    paths[-1].write_text(text[:start] + junk + text[start + cut :])
    try:
        rig = read_calibration(paths).rig(SIZE)
    except Nas3dError as error:
        assert folder.name in str(error)
    else:
        assert rig.baseline_m > 0
        assert rig.rectify([np.zeros(SIZE, np.uint8)] * 2)[0].shape == SIZE
