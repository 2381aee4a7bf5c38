"""Layouts of real pairs, procedural scenes, and how they are split and mixed."""

import cv2
import numpy as np
import pytest
import torch
from conftest import plain_folder, shifted_pair

from nas3d import Nas3dError
from nas3d.stereo.data import StereoData, StereoOptions
from nas3d.stereo.datasets.layouts import find_pairs
from nas3d.stereo.datasets.pairs import Pair, split_by_scene
from nas3d.stereo.images import write_disparity
from nas3d.stereo.scenes.augment import random_crop, rescaled
from nas3d.stereo.scenes.render import render_scene
from nas3d.stereo.scenes.textures import built_in_textures


def write(root, files):
    for name, pixels in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".pfm"):
            write_disparity(root / name, pixels)
        else:
            cv2.imwrite(str(root / name), pixels)


def mismatch(pair, offset=0.0):
    """The median difference between the left view and the right one warped by the truth."""
    rows, columns = np.indices(pair.disparity.shape, np.float32)
    x = columns - np.nan_to_num(pair.disparity) - offset
    warped = cv2.remap(pair.right, x, rows, cv2.INTER_LINEAR)
    difference = np.abs(warped.astype(float) - pair.left).mean(2)
    return difference[np.isfinite(pair.scored) & (x >= 2)].mean()


@pytest.mark.parametrize(
    ("pattern", "views", "truth", "width", "stored"),
    [
        ("venus/im{}.ppm", "26", "venus/disp2.pgm", 434, np.uint8(80)),
        ("t/scene1.row3.col{}.ppm", "34", "t/truedisp.row3.col3.pgm", 384, np.uint8(160)),
        ("cones/im{}.png", "26", "cones/disp2.png", 450, np.uint8(40)),
        ("conesH/im{}.ppm", "26", "conesH/disp2.pgm", 900, np.uint8(20)),
        ("Art/view{}.png", "15", "Art/disp1.png", 463, np.uint8(30)),
        ("Art/view{}.png", "15", "Art/disp1.png", 620, np.uint8(20)),
        ("Art/Illum1/Exp1/view{}.png", "15", "Art/disp1.png", 1390, np.uint8(10)),
        ("Piano-perfect/im{}.png", "01", "Piano-perfect/disp0.pfm", 50, np.float32(10)),
        ("trainingQ/A/im{}.png", "01", "trainingQ/A/disp0GT.pfm", 50, np.float32(10)),
        ("training/image_{}/0_10.png", "23", "training/disp_occ_0/0_10.png", 50, np.uint16(2560)),
        ("training/colored_{}/0_10.png", "01", "training/disp_noc/0_10.png", 50, np.uint16(2560)),
        ("{}/A.JPG", ("Left", "Right"), "Disparity/a.pfm", 50, np.float32(10)),
    ],
)
def test_each_layout_is_found_and_gives_pixels(tmp_path, pattern, views, truth, width, stored):
    left, right = map(pattern.format, views)
    view = np.zeros((4, width, 3), np.uint8)
    write(tmp_path, {left: view, right: view + 200, truth: np.full((4, width), stored)})
    (files,) = find_pairs(tmp_path)
    pair = files.read()
    assert pair.left.mean() < pair.right.mean()
    assert (pair.disparity == 10).all()


def test_kitti_trains_on_all_truth_and_scores_what_both_views_see(tmp_path):
    view, truth = np.zeros((1, 2, 3), np.uint8), np.array([[256, 512]], np.uint16)
    frames = {f"image_{n}/000000_{f}.png": view for n in (2, 3) for f in (10, 11)}
    maps = {
        "disp_occ_0/000000_10.png": truth,
        "disp_noc_0/000000_10.png": truth * np.uint16([0, 1]),
    }
    write(tmp_path, frames | maps)
    (files,) = find_pairs(tmp_path)
    assert files.read().disparity.tolist() == [[1, 2]]
    np.testing.assert_array_equal(files.read().scored, [[np.nan, 2]])


def test_unmatched_and_missing_files_are_named(tmp_path):
    with pytest.raises(Nas3dError, match=r"no stereo pairs.*left/, right/"):
        find_pairs(tmp_path)
    plain_folder(tmp_path, 3)
    write_disparity(tmp_path / "disparity/0.pfm", np.ones((2, 2)))
    with pytest.raises(Nas3dError, match=r"0\.pfm is 2x2, but .*0\.png is 96x128"):
        find_pairs(tmp_path)[0].read()
    (tmp_path / "right/1.png").unlink()
    with pytest.raises(Nas3dError, match=r"right has no file for 1 of 3 pairs \(1\)"):
        find_pairs(tmp_path)


def test_versions_of_a_scene_stay_on_one_side(tmp_path):
    view = np.zeros((2, 2), np.uint8)
    for scene in ("Aloe", "Cloth1", "Cloth2", "Wood1", "Wood2"):
        write(tmp_path, {f"{scene}/{name}.png": view for name in ("view1", "view5", "disp1")})
    training, validation = split_by_scene(find_pairs(tmp_path), 0.2)
    assert [pair.left.parent.name for pair in validation] == ["Wood1", "Wood2"]
    assert len(training) == 3


def test_the_last_frames_of_a_folder_validate(tmp_path):
    data = StereoData(StereoOptions(), 0, [plain_folder(tmp_path, 12, (8, 16))])
    assert [pair.left.stem for pair in data.held_out] == ["9", "10", "11"]
    assert not set(data.held_out) & set(data.training)


@pytest.mark.parametrize("seed", range(5))
def test_a_scenes_truth_explains_its_views_to_half_a_pixel(seed):
    pair = render_scene(np.random.default_rng(seed), built_in_textures(), (96, 192), 48)
    assert 0 <= np.nanmin(pair.disparity) < np.nanmax(pair.disparity) <= 48
    assert mismatch(pair) < min(mismatch(pair, -0.5), mismatch(pair, 0.5))


@pytest.mark.parametrize("seed", range(8))
def test_crops_and_rescaling_keep_the_truth_true(seed):
    wall = Pair(*shifted_pair(200, 400, 30), np.full((200, 400), 30, np.float32))
    pair = rescaled(random_crop(np.random.default_rng(seed), wall, (64, 192), 40), 80, 288)
    assert mismatch(pair) < min(mismatch(pair, -0.5), mismatch(pair, 0.5))


def test_a_batch_depends_on_seed_and_step_alone(tmp_path):
    options, folder = StereoOptions(crop=(96, 96)), plain_folder(tmp_path, 4)
    first, second, other = (StereoData(options, seed, [folder]) for seed in (0, 0, 1))
    first.training_batch(0)
    assert torch.equal(first.training_batch(5)["left"], second.training_batch(5)["left"])
    assert not torch.equal(first.training_batch(5)["left"], first.training_batch(6)["left"])
    assert not torch.equal(first.training_batch(5)["left"], other.training_batch(5)["left"])


def test_real_sets_are_read_at_their_true_scale(real_data):
    for name, count in (("middlebury", 34), ("middeval3", 4), ("kitti2015", 16)):
        pairs = find_pairs(real_data / name)
        assert len(pairs) == count
        for files in pairs:
            pair = files.read()
            assert mismatch(pair) < min(mismatch(pair, -2), mismatch(pair, 2)), files.left


def test_a_crop_of_strips_changes_scene_between_them():
    options = StereoOptions(batch_size=1, crop=(75, 96), strips=4, max_disparity=16, real_share=0)
    for step in range(8):
        batch = StereoData(options, 0, ()).training_batch(step)
        assert batch["left"].shape == (1, 75, 96, 3)
    truth = batch["disparity"][0, 0].nan_to_num()
    jumps = truth.diff(dim=0).abs().median(1).values
    assert sorted(jumps.topk(3).indices.tolist()) == [18, 37, 56]
