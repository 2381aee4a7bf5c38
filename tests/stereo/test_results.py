"""What `predict` may replace, and what a run or `evaluate` takes for the same data."""

import os
import shutil

import cv2
import numpy as np
import pytest
from conftest import TINY, contents, plain_folder, shifted_pair
from test_camera import moving, video

import nas3d
from nas3d import Nas3dError
from nas3d.stereo.datasets.layouts import find_pairs
from nas3d.stereo.images import write_disparity
from nas3d.stereo.result_folder import result_folder

RIG = {"focal": 400, "baseline": "5cm"}


def test_only_files_that_nas3d_wrote_are_deleted(bundle, tmp_path):
    sources = [tmp_path / "left.png", tmp_path / "right.png"]
    for path, view in zip(sources, shifted_pair(96, 160, 8), strict=True):
        cv2.imwrite(str(path), view)
    (tmp_path / "cloud.ply").write_text("mine")
    mine, model = contents(tmp_path), nas3d.load(bundle, **RIG)
    model.predict_files(sources, tmp_path, outputs=["disparity", "depth", "confidence"])
    (tmp_path / "confidence.png").write_text("mine now")
    model.predict_files(sources, tmp_path, True, ["disparity"])
    assert contents(tmp_path).items() >= mine.items()
    assert (tmp_path / "confidence.png").read_text() == "mine now"
    assert not (tmp_path / "depth.pfm").exists()
    with pytest.raises(Nas3dError, match=r"left\.png is an input"):
        model.predict_files(sources, tmp_path, True, ["rectified"])
    assert contents(tmp_path).items() >= mine.items()


def test_a_folder_holds_one_runs_frames(bundle, tmp_path):
    source = video(tmp_path / "a.avi", [np.hstack(views) for views in moving(5)])
    source = source.rename(tmp_path / os.fsdecode(b"caf\xe9.avi"))
    model, out = nas3d.load(bundle), tmp_path / "out"
    model.predict_files([source], out, outputs=["confidence"])
    (out / "000004/notes.txt").write_text("mine")
    with pytest.raises(Nas3dError, match="--overwrite"):
        model.predict_files([source], out, outputs=["disparity"])
    assert model.predict_files([source], out, True, ["disparity"], limit=2)["frames"] == 2
    left = sorted(str(path.relative_to(out)) for path in out.glob("*/*"))
    assert left == ["000000/disparity.pfm", "000001/disparity.pfm", "000004/notes.txt"]
    with result_folder(out, True), pytest.raises(Nas3dError, match="in use"):
        model.predict_files([source], out, True)
    shutil.copytree(out / "000000", out / "kept")
    with pytest.raises(Nas3dError, match="no record of writing"):
        model.predict_files([source], out, True)


@pytest.mark.parametrize("changed", ["disparity/1.pfm", "right/1.png"])
def test_a_file_corrected_under_its_old_name_is_other_data(tmp_path, changed):
    keys = TINY | {"steps": 1, "scored_subnets": 2, "data": plain_folder(tmp_path / "pairs", 3)}
    nas3d.search("stereo", tmp_path / "run", **keys)
    shutil.copy(
        plain_folder(tmp_path / "new", 2, truth=9, seed=9) / changed, keys["data"] / changed
    )
    with pytest.raises(Nas3dError, match="other data"):
        nas3d.search("stereo", tmp_path / "run", **keys)


def test_a_gumbel_run_retrains_on_its_own_data_or_not_at_all(tmp_path):
    data, run = plain_folder(tmp_path / "pairs", 3), tmp_path / "run"
    keys = {"strategy": "gumbel", "steps": 1, "candidates": 1, "pinned": {"resolution": 0.5}}
    nas3d.search("stereo", run, data=data, **TINY | keys)
    options = {"run": run, "arch": "largest", "size": "32x64", "max_disparity": 16}
    for given in (None, plain_folder(tmp_path / "other", 3, seed=7)):
        with pytest.raises(Nas3dError, match=r"on the data of its search.*--data"):
            nas3d.extract(tmp_path / "model", data=given, **options)
    assert nas3d.extract(tmp_path / "model", data=data, **options)["seen"]["hashes"]

    halved = tmp_path / "halved"
    plain_folder(halved, 4, (48, 64), seed=20)
    for file in data.glob("[lr]*/*.png"):
        cv2.imwrite(
            str(halved / file.relative_to(data)),
            cv2.resize(cv2.imread(str(file)), (64, 48), interpolation=cv2.INTER_AREA),
        )
    assert nas3d.evaluate(tmp_path / "model", halved)["left_out_as_seen"] == 3


def test_evaluate_has_sgbm_trust_thin_structures_and_metres(bundle, tmp_path):
    left, right = shifted_pair(96, 160, 8)
    truth = np.full((96, 160), 8, np.float32)
    truth[:, 80:84] = 20  # a pole that neither view shows, and so nobody finds
    write_disparity(tmp_path / "scene/disp0GT.pfm", truth)
    for name, view in (("im0", left), ("im1", right)):
        cv2.imwrite(str(tmp_path / f"scene/{name}.png"), view)
    calibration = "cam0=[400 0 80; 0 400 48; 0 0 1]\ndoffs=0\nbaseline=50\nwidth=160\nheight=96"
    (tmp_path / "scene/calib.txt").write_text(calibration)
    result = nas3d.evaluate(bundle, tmp_path)
    for found in (result, result["sgbm"]):
        assert found["thin"] == 0 and found["trusted"] > 80 and 0 <= found["depth_error_m"] < 0.1
        assert found["bad2_trusted"] == pytest.approx(2.6, abs=1.5)


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_scene_flows_maps_are_not_views(tmp_path):
    for folder, suffix in (
        ("frames_cleanpass", "png"),
        ("disparity", "pfm"),
        ("object_index", "png"),
    ):
        touch(tmp_path, *(f"{folder}/A/0/{side}/6.{suffix}" for side in ("left", "right")))
    (pair,) = find_pairs(tmp_path, truth=False)
    assert pair.left == tmp_path / "frames_cleanpass/A/0/left/6.png"


def test_numbered_scenes_are_apart_and_middleburys_variants_together(tmp_path):
    names = ["scene001", "scene002", "take1", "take2", "Cloth1", "Cloth2", "Piano", "PianoL"]
    touch(tmp_path, *(f"{name}/im{n}.png" for name in names for n in (0, 1)))
    assert len({pair.scene for pair in find_pairs(tmp_path, truth=False)}) == 6
