"""Public data sets, as small trees in their documented layouts."""

import json

import cv2
import numpy as np
import pytest
from conftest import plain_folder, shifted_pair, write_volume
from test_stereo_data import write

import nas3d
from nas3d import Nas3dError
from nas3d.ct.cohort.sources import list_scans
from nas3d.ct.scans.files import read_scan
from nas3d.stereo.data import StereoData, StereoOptions
from nas3d.stereo.datasets.layouts import find_pairs
from nas3d.stereo.images import read_disparity

VIEW = np.zeros((2, 3, 3), np.uint8)


def test_sintels_colours_are_digits_and_its_masks_hide_pixels(tmp_path):
    frame, flagged = "alley_1/frame_0001.png", np.array([[0, 255, 0], [0, 0, 0]], np.uint8)
    views = [f"{look}_{side}" for look in ("clean", "final") for side in ("left", "right")]
    files = dict.fromkeys(views, VIEW) | {"disparities": VIEW + np.uint8([0, 32, 100])}  # as BGR
    files |= {"occlusions": flagged, "outofframe": flagged[::-1].copy()}
    write(tmp_path, {f"training/{folder}/{frame}": pixels for folder, pixels in files.items()})
    clean, final = find_pairs(tmp_path)
    assert clean.scene == final.scene == "alley"
    assert (final.read().disparity == 400.5).all()
    assert np.isnan(final.read().scored).tolist() == [[False, True, False]] * 2


def test_scene_flows_truth_is_found_and_its_test_pairs_never_train(tmp_path):
    scenes = {
        "flyingthings3d": ["TRAIN/A/0000", "TRAIN/A/0001", "TEST/A/0000"],
        "monkaa": ["funnyworld_x2"],
        "driving": ["15mm_focallength/scene_forwards/fast"],
    }
    for subset, scene in [(name, scene) for name in scenes for scene in scenes[name]]:
        views = {f"frames_finalpass/{scene}/{side}/0006.png": VIEW for side in ("left", "right")}
        write(tmp_path / subset, views | {f"disparity/{scene}/left/0006.pfm": np.full((2, 3), 7.0)})
    pairs = find_pairs(tmp_path)
    assert [pair.read().disparity.max() for pair in pairs] == [7] * 5
    data = StereoData(StereoOptions(), 0, [tmp_path / "flyingthings3d/frames_finalpass"])
    assert [pair.scene for pair in data.training + data.held_out] == [
        "TRAIN/A/0000",
        "TRAIN/A/0001",
    ]


def test_eth3ds_truth_may_lie_in_a_folder_of_its_own(tmp_path):
    write(tmp_path / "two_view_training/forest_1s", {"im0.png": VIEW, "im1.png": VIEW})
    write(tmp_path / "two_view_training_gt/forest_1s", {"disp0GT.pfm": np.full((2, 3), 4.0)})
    (pair,) = find_pairs(tmp_path)
    assert (pair.read().disparity == 4).all()


def test_sets_are_mixed_by_weight(tmp_path):
    folders = [plain_folder(tmp_path / str(n), n, (96, 96), truth=n) for n in (2, 9)]
    keys = {"crop": (96, 96), "batch_size": 200, "real_share": 1, "geometry": "kept"}
    for weights, share in (((), 1 / 7), ((3, 1), 3 / 4)):
        batch = StereoData(StereoOptions(**keys, data_weights=weights), 0, folders).training_batch(
            0
        )
        assert (batch["disparity"][:, 0, 9, 9] == 2).float().mean() == pytest.approx(share, abs=0.1)
    with pytest.raises(Nas3dError, match="each of 2 data paths"):
        StereoData(StereoOptions(data_weights=(1,)), 0, folders)


@pytest.mark.parametrize(
    ("pattern", "sides", "written", "time"),
    [
        ("testing/image_{}/000003_10.png", "23", "disp_0/000003_10.png", None),
        ("testing/colored_{}/000003_10.png", "01", "000003_10.png", None),
        ("testQ/Hoops/im{}.png", "01", "testQ/Hoops/disp0nas3d.pfm", "timenas3d.txt"),
        ("two_view_test/a/im{}.png", "01", "low_res_two_view/a.pfm", "a.txt"),
    ],
)
def test_submission_files(bundle, tmp_path, pattern, sides, written, time):
    views = dict(zip(map(pattern.format, sides), shifted_pair(64, 96, 8), strict=True))
    write(tmp_path / "set", views | {name.replace("_10", "_11"): x for name, x in views.items()})
    assert nas3d.evaluate(bundle, tmp_path / "set", submission=tmp_path / "out")["maps"] == 1
    assert np.nanmedian(read_disparity(tmp_path / "out" / written)).round() == 8
    if time:
        assert float((tmp_path / "out" / written).with_name(time).read_text().split()[-1]) > 0
    with pytest.raises(Nas3dError, match="already holds"):
        nas3d.evaluate(bundle, tmp_path / "set", submission=tmp_path / "out")


def test_mosmeddatas_grades_become_two_classes(tmp_path):
    for grade in range(5):
        write_volume(tmp_path / f"studies/CT-{grade}/study_000{grade}.nii.gz", grade)
    write_volume(tmp_path / "masks/study_0001_mask.nii.gz", 9)
    assert [entry.label for entry in list_scans(tmp_path).entries] == ["normal"] + ["covid"] * 4


@pytest.mark.parametrize(
    ("scans", "name", "dtype"),
    [
        (["CP/0/3131", "NCP/1/1001", "Normal/7/742"], "{:04}.png", np.uint8),
        (
            ["covid/patient1/SR_2", "normal/patient7/SR_3", "normal/patient9/SR_2"],
            "IM{:05}.tif",
            np.uint16,
        ),
    ],
)
def test_cc_ccii_and_covid_ctset_with_their_split_files(tmp_path, scans, name, dtype):
    for scan in scans:
        (tmp_path / scan).mkdir(parents=True)
        for index in range(4):
            cv2.imwrite(str(tmp_path / scan / name.format(index)), np.full((8, 8), index, dtype))
    entries = list_scans(tmp_path).entries
    assert [f"{e.label}/{e.patient}" for e in entries] == [
        scan.rpartition("/")[0] for scan in scans
    ]
    assert read_scan(entries[0].source).voxels.shape == (4, 8, 8)

    for split, scan in zip(("train", "test"), scans, strict=False):
        label, patient, series = scan.split("/")
        (tmp_path / f"ct_{split}.json").write_text(json.dumps({label: {patient: {series: []}}}))
    listing = list_scans(tmp_path)
    assert [entry.split for entry in listing.entries] == ["train", "test"]
    assert [item["reason"] for item in listing.left_out] == ["in no split file"]
    (tmp_path / "ct_test.json").write_text("[1]")
    with pytest.raises(Nas3dError, match=r"ct_test\.json must nest"):
        list_scans(tmp_path)


def test_a_link_that_loops_is_not_followed(tmp_path):
    plain_folder(tmp_path / "a/pairs", 1)
    (tmp_path / "a/again").symlink_to(tmp_path)
    assert len(find_pairs(tmp_path)) == 1
