"""The camera check, streams of frames, and adaptation."""

import json
import shutil

import cv2
import numpy as np
import pytest
from conftest import ROOT, assert_one_error, command, contents, invoke, plain_folder, shifted_pair
from test_predict import save

import nas3d
from nas3d import Nas3dError
from nas3d.artifacts.images import decode
from nas3d.artifacts.run import WEIGHTS
from nas3d.artifacts.tensors import load_tensors
from nas3d.products import SHIPPED_RUN
from nas3d.stereo.camera import frames
from nas3d.stereo.camera.check import check_views
from nas3d.stereo.datasets.layouts import find_pairs
from nas3d.stereo.images import read_disparity

BRIEF = {
    "steps": 3,
    "batch_size": 1,
    "crop": "96x128",
    "calibration_batches": 2,
    "report": "no",
    "threads": 1,
}


def video(path, images):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 10, images[0].shape[1::-1])
    for image in images:
        writer.write(image)
    writer.release()
    return path


def moving(count):
    """Frame n is at a disparity of 6 + n."""
    return [shifted_pair(96, 160, 6 + number, number) for number in range(count)]


def medians(out):
    return [np.nanmedian(read_disparity(p)).round() for p in sorted(out.glob("*/disparity.pfm"))]


def test_swapped_views_are_refused_and_the_proper_order_passes_silently(bundle, tmp_path):
    files = save(tmp_path, **dict(zip("lr", shifted_pair(96, 160, 8), strict=True)))
    out = ("--out", tmp_path / "out")
    assert_one_error(command("predict", bundle, *files[::-1], *out), "left and right", "swapped")
    assert not (tmp_path / "out").exists()
    result = command("predict", bundle, *files, *out, "--focal", "400", "--baseline", "5cm")
    assert (result.returncode, result.stderr) == (0, "")
    assert np.nanmedian(read_disparity(tmp_path / "out/depth.pfm")) == pytest.approx(2.5, rel=0.03)
    assert (tmp_path / "out/cloud.ply").stat().st_size > 15 * 96 * 160 / 2
    assert (
        command("predict", bundle, *files[::-1], *out, "--no-check", "--overwrite").returncode == 0
    )
    assert not (tmp_path / "out/depth.pfm").exists()


def test_rows_out_of_line_are_refused_with_their_offset(bundle):
    left, right = shifted_pair(102, 160, 8)
    with pytest.raises(Nas3dError, match=r"6\.0 px out of line.*rectification"):
        nas3d.load(bundle)(left[6:], right[:-6])
    with pytest.raises(Nas3dError, match="same image"):
        nas3d.load(bundle)(left, left)


def test_a_scene_too_near_or_too_blank_is_said_once(bundle, caplog):
    model = nas3d.load(bundle)
    for _ in range(2):
        model(*shifted_pair(96, 160, 50))
        model(np.zeros((96, 160), np.uint8), np.ones((96, 160), np.uint8))
    near, blank = caplog.messages
    assert "--max-disparity 64" in near
    assert "too little in common" in blank


def test_a_bad_frame_of_a_running_camera_has_no_depth_and_says_why(bundle):
    model, pair = nas3d.load(bundle, focal=400, baseline="5cm"), shifted_pair(96, 160, 8)
    faults = {
        "swapped": pair[::-1],
        "no evidence": [view * 0 for view in pair],
        "differ in size": (pair[0], pair[1][1:]),
    }
    for cause, views in faults.items():
        for _ in range(4):
            assert np.nanmedian(model(*pair).depth) == pytest.approx(2.5, rel=0.03)
        found = model(*views)
        assert cause in found.problem and np.isnan(found.depth).all()


def test_an_unreadable_frame_does_not_end_its_stream(bundle, tmp_path):
    (plain_folder(tmp_path / "data", 4) / "right/2.png").write_text("cut")
    model, out = nas3d.load(bundle, focal=400, baseline="5cm"), tmp_path / "out"
    result = model.predict_files([tmp_path / "data"], out, outputs=["millimetres", "video"])
    assert (result["frames"], list(result["problems"])) == (4, ["2"])
    assert "right/2.png cannot be read" in (out / "2/problem.txt").read_text()
    depths = [np.median(decode(out / f"{n}/depth.png")) for n in range(4)]
    assert depths == pytest.approx([2500, 2500, 0, 2500], rel=0.03)
    assert json.loads((out / "3/camera.json").read_text())["fx"] == 400
    assert cv2.VideoCapture(str(out / "result.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 4


@pytest.mark.parametrize(("rows", "roll"), [(3, 0), (-1.5, 0), (0, 0.012)])
def test_rows_that_are_a_little_out_of_line_are_corrected(bundle, rows, roll, caplog):
    left, right = shifted_pair(192, 320, 16)
    moved = np.float32([[1, 0, 0], [roll, 1, rows - 160 * roll]])
    drifted = cv2.warpAffine(right, moved, (320, 192), flags=cv2.INTER_CUBIC)
    camera = nas3d.load(bundle).camera
    camera.inspect(camera.take([left, drifted]), 1, 32)
    corrected = camera.rectify([left, drifted])[1]
    assert "are corrected" in caplog.text
    assert np.abs(corrected - right.astype(float))[8:-8].mean() < 2


def test_there_is_no_depth_past_the_range_limit(bundle):
    for limit, share in (("2m", 0), ("300cm", 1)):
        model = nas3d.load(bundle, focal=400, baseline="5cm", max_depth=limit, principal="70,40")
        found = model(*shifted_pair(96, 160, 8))
        assert np.isfinite(found.depth).mean() == pytest.approx(share, abs=0.15)
    assert (found.rig.intrinsics()["cx"], found.rig.intrinsics()["cy"]) == (70, 40)


def test_adapt_takes_a_video(tmp_path):
    source = video(tmp_path / "both.avi", list(map(np.hstack, moving(3))))
    result = nas3d.adapt(source, tmp_path / "run", **BRIEF | {"steps": 1})
    assert result["labels"] == "model-labelled"
    assert len(list(tmp_path.glob("run/pairs/left/*"))) == 3


def test_the_check_passes_real_pairs_and_catches_their_faults(real_data):
    for files in find_pairs(real_data):
        left, right = files.views()
        assert not getattr(check_views((left, right), 1, 192), "message", None), files.left
        assert check_views((right, left), 1, 192).kind == "swapped", files.left
        assert check_views((left[3:], right[:-3]), 1, 192).kind in ("drift", "rows"), files.left


def test_frames_that_are_rectified_ahead_give_the_same_depth(bundle, tmp_path):
    lens, distortion = np.array([[150.0, 0, 80], [0, 150, 48], [0, 0, 1]]), [-0.05, 0, 0, 0, 0]
    raw = {"M1": lens, "M2": lens, "D1": distortion, "D2": distortion, "R": np.eye(3)}
    raw |= {"T": [-0.12, 0, 0], "image_width": 160, "image_height": 96}
    source = [video(tmp_path / "both.avi", list(map(np.hstack, moving(5))))]
    streamed, called = (nas3d.load(bundle, calib=raw, check=False) for _ in range(2))
    for (_, found), frame in zip(streamed.stream(source), frames.Frames(source), strict=True):
        assert found.trusted.mean() > 0.3
        np.testing.assert_array_equal(found.depth, called(*frame.views).depth)


@pytest.mark.parametrize("kind", ["folders", "videos", "side by side"])
def test_every_frame_of_a_stream_gets_its_own_result(bundle, tmp_path, kind):
    pairs = moving(5)
    if kind == "folders":
        sources = [tmp_path / "left", tmp_path / "right"]
        for side, folder in enumerate(sources):
            folder.mkdir()
            save(folder, **{f"{folder.name}_{n}": pair[side] for n, pair in enumerate(pairs)})
    elif kind == "videos":
        sources = [video(tmp_path / f"{n}.avi", [pair[n] for pair in pairs]) for n in (0, 1)]
    else:
        sources = [video(tmp_path / "both.avi", list(map(np.hstack, pairs)))]
    result = command("predict", bundle, *sources, "--out", tmp_path / "out", "--json")
    assert json.loads(result.stdout)["frames"] == 5, result.stderr
    assert "5/5" in result.stderr
    assert medians(tmp_path / "out") == [6, 7, 8, 9, 10]
    before = contents(tmp_path / "out")
    assert_one_error(command("predict", bundle, *sources, "--out", tmp_path / "out"), "--overwrite")
    assert contents(tmp_path / "out") == before


def test_a_video_that_ends_early_is_named_and_the_frames_done_are_kept(bundle, tmp_path):
    pairs, model = moving(8), nas3d.load(bundle)
    left = video(tmp_path / "left.avi", [pair[0] for pair in pairs])
    right = video(tmp_path / "right.avi", [pair[1] for pair in pairs[:3]])
    with pytest.raises(Nas3dError, match=r"right\.avi ends after 3 frames"):
        model.predict_files([left, right], tmp_path / "short")
    assert medians(tmp_path / "short") == [6, 7, 8]
    both = video(tmp_path / "both.avi", list(map(np.hstack, pairs)))
    both.write_bytes(both.read_bytes()[: both.stat().st_size * 6 // 10])
    with pytest.raises(Nas3dError, match=r"both\.avi ends early.*of its 8"):
        model.predict_files([both], tmp_path / "cut")
    assert medians(tmp_path / "cut")[:3] == [6, 7, 8]


def test_sources_that_do_not_pair_up_are_refused(bundle, tmp_path):
    data, model = plain_folder(tmp_path / "data", 3), nas3d.load(bundle)
    (data / "right/1.png").unlink()
    for sources, message in (
        (["left", "right"], "'1' where .* has '2'"),
        (["left", "right/0.png"], "not of one kind"),
        (["left/0.png"], "not two views side by side"),
    ):
        with pytest.raises(Nas3dError, match=message):
            model.predict_files([data / source for source in sources], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_live_camera_runs_for_the_frames_asked_and_is_released(bundle, tmp_path, monkeypatch):
    recording = video(tmp_path / "both.avi", list(map(np.hstack, moving(6))))
    camera = cv2.VideoCapture(str(recording))
    monkeypatch.setattr(frames.cv2, "VideoCapture", {2: camera}.get)
    nas3d.load(bundle).predict_files(["camera:2"], tmp_path / "out", outputs=["disparity"], limit=4)
    assert medians(tmp_path / "out") == [6, 7, 8, 9]
    assert len(list(tmp_path.glob("out/*/*"))) == 4
    assert not camera.isOpened()


def test_the_camera_loop_prints_distances(bundle, tmp_path):
    recording = video(tmp_path / "both.avi", list(map(np.hstack, moving(3))))
    (calib := tmp_path / "calib.txt").write_text(
        "cam0=[400 0 80;0 400 48;0 0 1]\ndoffs=0\nbaseline=60"
    )
    result = command(bundle, recording, "--calib", calib, script=(ROOT / "deploy/camera_loop.py",))
    distances = [float(line.split()[1]) for line in result.stdout.splitlines()]
    assert distances == pytest.approx([4, 24 / 7, 3], rel=0.1), result.stderr


def test_a_huge_rate_shows_both_scores_and_keeps_the_starting_weights(tmp_path, caplog):
    data = plain_folder(tmp_path / "pairs", 4)
    result = nas3d.adapt(data, tmp_path / "run", learning_rate=30, **BRIEF)
    assert result["kept"] == "start"
    assert result["after"]["middle"]["bad2"] > result["before"]["middle"]["bad2"]
    assert "starting weights are kept" in caplog.text
    (tmp_path / "run/result.json").unlink()  # as a kill at the very end leaves it
    assert nas3d.adapt(data, tmp_path / "run", learning_rate=30, **BRIEF) == result
    assert (tmp_path / "run" / WEIGHTS).read_bytes() == (SHIPPED_RUN / WEIGHTS).read_bytes()
    for name, run in (("kept", tmp_path / "run"), ("shipped", None)):
        nas3d.extract(tmp_path / name, run=run, arch="smallest", size="64x96")
    assert len({(tmp_path / name / "model.onnx").read_bytes() for name in ("kept", "shipped")}) == 1


def test_adapt_learns_what_truth_teaches_and_never_tests_on_it(shipped, tmp_path):
    data = plain_folder(tmp_path / "pairs", 4, truth=11)  # 3 px from what the views show
    keys = {"steps": 20, "learning_rate": 1e-2, "geometry": "kept", "real_share": 1}
    result = nas3d.adapt(data, tmp_path / "run", **BRIEF | keys)
    assert (result["kept"], result["labels"]) == ("trained", "true")
    arch = shipped.space.largest() | {"resolution": 1}
    nas3d.extract(tmp_path / "model", run=tmp_path / "run", arch=arch, size="96x128")
    assert (
        nas3d.evaluate(tmp_path / "model", plain_folder(tmp_path / "new", 1, truth=11, seed=9))[
            "epe"
        ]
        < 2
    )
    with pytest.raises(Nas3dError, match="trained or chosen on all"):
        nas3d.evaluate(tmp_path / "model", data)


def test_the_start_keeps_its_share_of_the_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("nas3d.pipelines.supernet._verdict", lambda *_: {"kept": "trained"})
    data = plain_folder(tmp_path / "pairs", 4)
    for share in ("0", "0.25"):
        nas3d.adapt(data, tmp_path / share, **BRIEF, start_share=share)
    start, trained, mixed = (
        load_tensors(run / WEIGHTS)["refinement.head.weight"]
        for run in (SHIPPED_RUN, tmp_path / "0", tmp_path / "0.25")
    )
    assert not trained.equal(start)
    np.testing.assert_allclose(mixed - start, 0.75 * (trained - start), atol=1e-6)


def test_adapt_labels_pairs_itself_resumes_and_refuses_swapped_ones(tmp_path):
    data = plain_folder(tmp_path / "pairs", 4)
    shutil.rmtree(data / "disparity")
    arguments = ("adapt", "--data", data, *(f"{k}={v}" for k, v in BRIEF.items()), "--out")
    first = invoke(*arguments, tmp_path / "run")
    assert "(model-labelled)" in first.stdout, first.stderr
    labels = find_pairs(tmp_path / "run/pairs")[0].read().disparity
    assert np.isfinite(labels).mean() > 0.7
    assert np.nanmax(abs(labels - 8)) < 2
    assert nas3d.adapt(data, tmp_path / "run", **BRIEF)["steps"] == 3
    for old, new in (("left", "x"), ("right", "left"), ("x", "right")):
        (data / old).rename(data / new)
    with pytest.raises(Nas3dError, match="other data"):
        nas3d.adapt(data, tmp_path / "run", **BRIEF)
    with pytest.raises(Nas3dError, match=r"0\.png: .*swapped"):
        nas3d.adapt(data, tmp_path / "other", **BRIEF)
