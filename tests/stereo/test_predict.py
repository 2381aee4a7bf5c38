"""Running a bundle, from Python and the command line."""

import json
import shutil
from functools import partial

import cv2
import numpy as np
import pytest
from conftest import (
    TINY_CT,
    WITHOUT_TORCH,
    assert_one_error,
    command,
    contents,
    plain_folder,
    shifted_pair,
)

import nas3d
from nas3d import Nas3dError
from nas3d.cli import summaries
from nas3d.cli.demo import run_demo
from nas3d.stereo.datasets.layouts import find_pairs
from nas3d.stereo.evaluation import score_pairs
from nas3d.stereo.images import read_disparity
from nas3d.stereo.sgbm import Sgbm


def save(folder, **images):
    for name, pixels in images.items():
        cv2.imwrite(str(folder / f"{name}.png"), pixels)
    return [folder / f"{name}.png" for name in images]


def test_any_size_comes_back_and_unequal_views_are_refused(bundle, tmp_path):
    left, right = shifted_pair(67, 101, 8)
    result = command("predict", bundle, *save(tmp_path, l=left, r=right), "--out", tmp_path / "a")
    assert result.returncode == 0, result.stderr
    disparity = read_disparity(tmp_path / "a/disparity.pfm")
    assert disparity.shape == (67, 101)
    assert np.nanmedian(abs(disparity - 8)) < 0.5
    assert cv2.imread(str(tmp_path / "a/disparity.png")).shape[1] == 101

    files = save(tmp_path, l=left, r=right[:60])
    assert_one_error(
        command("predict", bundle, *files, "--out", tmp_path / "b"), "67x101", "60x101"
    )
    assert not (tmp_path / "b").exists()


def test_grey_equals_its_three_channel_copy(bundle, tmp_path):
    left, right = (view[..., 0] for view in shifted_pair(64, 96, 5))
    for name, spread in (("grey", lambda v: v), ("colour", lambda v: cv2.merge([v] * 3))):
        files = save(tmp_path, l=spread(left), r=spread(right))
        assert command("predict", bundle, *files, "--out", tmp_path / name).returncode == 0
    maps = [(tmp_path / name / "disparity.pfm").read_bytes() for name in ("grey", "colour")]
    assert maps[0] == maps[1]


def test_a_larger_pair_is_scaled_and_the_user_told(bundle, caplog):
    views = [cv2.resize(view, None, fx=2, fy=2) for view in shifted_pair(80, 160, 10)]
    disparity, confidence = nas3d.load(bundle)(*views)
    assert disparity.shape == confidence.shape == (160, 320)
    assert np.median(abs(disparity - 20)) < 1
    assert "160x320 pair is scaled down" in caplog.text


def test_confidence_is_lower_where_the_views_do_not_match(bundle):
    model, (left, right) = nas3d.load(bundle), shifted_pair(96, 160, 8)
    good = model(left, right).confidence
    bad = model(left, shifted_pair(96, 160, 8, seed=1)[1]).confidence
    assert 0 <= bad.min() <= bad.mean() < good.mean() - 0.2 < good.max() <= 1


def test_results_of_two_calls_do_not_share_memory(bundle):
    model = nas3d.load(bundle)
    first = model(*shifted_pair(96, 160, 4)).disparity
    model(*shifted_pair(96, 160, 20))
    assert np.median(first) == pytest.approx(4, abs=0.5)


@pytest.mark.parametrize("content", [b"", b"not an image", "cut", None])
def test_an_unreadable_image_is_named_and_earlier_results_stay(bundle, tmp_path, content):
    left, right = save(tmp_path, **dict(zip("lr", shifted_pair(64, 96, 5), strict=True)))
    nas3d.load(bundle)(*shifted_pair(64, 96, 5)).save(tmp_path / "out")
    before = contents(tmp_path / "out")
    assert_one_error(
        command("predict", bundle, left, right, "--out", tmp_path / "out"), "--overwrite"
    )
    if content is None:
        right.unlink()
    else:
        right.write_bytes(right.read_bytes()[:4000] if content == "cut" else content)
    result = command("predict", bundle, left, right, "--out", tmp_path / "out", "--overwrite")
    assert_one_error(result, right)
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize(
    "name", ["model.onnx", "weights.safetensors", "arch.json", "manifest.json"]
)
def test_a_damaged_bundle_names_its_file(bundle, tmp_path, name):
    copy = shutil.copytree(bundle, tmp_path / "model")
    data = (copy / name).read_bytes()
    for damaged in (data[: len(data) // 2], data.replace(b"2", b"3", 1)):
        (copy / name).write_bytes(damaged)
        assert_one_error(command("evaluate", copy, "--data", tmp_path), copy / name, "damaged")
    (copy / name).unlink()
    with pytest.raises(Nas3dError, match=name):
        nas3d.load(copy)


def test_evaluate_gives_figures_with_intervals(bundle, tmp_path):
    plain_folder(tmp_path / "right truth", 3)
    plain_folder(tmp_path / "wrong truth", 1, truth=18, seed=9)
    figures = json.loads(command("evaluate", bundle, "--data", tmp_path, "--json").stdout)
    assert figures["pairs"] == 4
    assert figures["epe"] == pytest.approx(10 / 4, abs=0.5)
    assert figures["bad2_ci"][0] < figures["bad2"] < figures["bad2_ci"][1]
    assert "95% interval" in command("evaluate", bundle, "--data", tmp_path).stdout


def test_running_a_bundle_needs_nothing_from_the_train_extra(bundle, tmp_path):
    data = plain_folder(tmp_path / "data", 1)
    for arguments in (
        ["--help"],
        ["predict", bundle, data / "left/0.png", data / "right/0.png", "--out", tmp_path / "out"],
        ["evaluate", bundle, "--data", data],
    ):
        result = command(*arguments, script=WITHOUT_TORCH)
        assert result.returncode == 0, result.stderr
    for arguments in (["extract", "--latency", "1s"], ["search", "stereo"], ["demo"]):
        result = command(*arguments, "--out", tmp_path / "new", script=WITHOUT_TORCH)
        assert_one_error(result, "pip install '.[train]'")


def test_the_shipped_supernet_beats_sgbm_on_real_pairs(real_data, shipped, tmp_path):
    nas3d.extract(tmp_path, arch=shipped.space.largest() | {"resolution": 0.75}, size="512x768")
    sgbm = score_pairs([Sgbm()], find_pairs(real_data / "middeval3"))[0]
    assert sgbm["bad2"] == pytest.approx(7.42, abs=0.05)
    assert nas3d.evaluate(tmp_path, real_data / "middeval3")["bad2"] < sgbm["bad2"]


def test_the_demo_runs_from_any_folder_and_keeps_earlier_ones(shipped, tmp_path, monkeypatch):
    """With a fixed network and a tiny search, as choosing them is tested elsewhere."""
    arch = shipped.space.smallest() | {"resolution": 1, "refine.upsample": "full"}
    monkeypatch.setattr(nas3d, "extract", partial(nas3d.extract, arch=arch), raising=False)
    search = nas3d.search
    tiny = TINY_CT | {"phantoms": 20}
    monkeypatch.setattr(nas3d, "search", lambda *given, **_: search(*given, **tiny), raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").mkdir()
    figures = run_demo(None, "60s", None)
    assert "OpenCV SGBM" in summaries.demo(json.loads(json.dumps(figures)))
    assert figures["nas3d"]["bad2"] < 1.5 * figures["sgbm"]["bad2"]
    assert read_disparity(tmp_path / "demo-2/disparity.pfm").shape == (500, 741)
    assert nas3d.load(tmp_path / "demo-2/bundle").size == (500, 741)
    assert figures["ct"]["cam"]["synthetic"]
    assert (tmp_path / "demo-2/ct/cam/axial.png").exists()
