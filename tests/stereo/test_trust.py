"""Nothing is trusted without evidence, and no calibration is believed against the views."""

import cv2
import numpy as np
import pytest
from conftest import ROOT, shifted_pair
from test_calibration import opencv

import nas3d
from nas3d import Nas3dError
from nas3d.artifacts.images import decode
from nas3d.stereo.camera.check import check_views
from nas3d.stereo.camera.formats import read_calibration
from nas3d.stereo.datasets.bundled import motorcycle
from nas3d.stereo.images import as_views, read_disparity, read_views

RIG = {"focal": 400, "baseline": "5cm"}


def without_evidence():
    rng, (y, x), wall = np.random.default_rng(0), np.indices((96, 160)), shifted_pair(96, 160, 8)[0]
    pairs = [[np.full((96, 160), grey, np.uint8)] * 2 for grey in (0, 128, 255)]
    pairs.append(list(rng.normal(20, 5, (2, 96, 160)).clip(0).astype(np.uint8)))
    pairs.append([(200 - ((x - 80) ** 2 + (y - 48) ** 2) / 600).astype(np.uint8)] * 2)
    return [*pairs, [wall, np.zeros_like(wall)], [np.full_like(wall, 255), wall]]


@pytest.mark.parametrize("views", without_evidence())
def test_no_network_is_trusted_where_the_views_hold_no_evidence(bundle, views, monkeypatch):
    for folder in (ROOT / "tests/stored/1/bundle", bundle):
        model = nas3d.load(folder, "cpu", check=False, **RIG)
        run = model.runner
        sure = type("Sure", (), {"inputs": run.inputs})
        sure.__call__ = lambda _, x, run=run: run(x) | {"confidence": run(x)["confidence"] * 0 + 1}
        monkeypatch.setattr(model, "runner", sure())
        found = model(*views)
        assert not found.confidence.any() and np.isnan(found.depth).all()
        assert np.isfinite(found.disparity).all()


def test_a_burnt_out_sky_is_not_trusted_and_the_wall_below_it_is(bundle):
    left, right = shifted_pair(96, 160, 8)
    left[:32] = right[:32] = 255
    trusted = nas3d.load(bundle, **RIG)(left, right).trusted
    assert not trusted[:32].any()
    assert trusted[40:, 16:].mean() > 0.9


def test_depth_is_invalid_wherever_it_is_not_trusted(bundle, tmp_path):
    found = nas3d.load(bundle, **RIG)(*shifted_pair(96, 160, 8))
    found.confidence[:20], found.disparity[20:30] = 0.79, 0.2
    found.save(tmp_path)
    assert np.isnan(found.depth[:30]).all() and np.nanmedian(found.depth) == pytest.approx(
        2.5, 0.03
    )
    np.testing.assert_array_equal(read_disparity(tmp_path / "depth.pfm"), found.depth)
    assert not decode(tmp_path / "disparity.png")[:30].any()
    assert np.isfinite(read_disparity(tmp_path / "disparity.pfm")).mean() > 0.99


def test_a_thermal_pair_is_the_full_range_pair():
    views = [view[..., 0] for view in shifted_pair(96, 160, 8)]
    low, high = np.percentile(views, (0.1, 99.9))
    views = [np.rint((view.clip(low, high) - low) * 255 / (high - low)) for view in views]
    raw = [(22000 + view * 1200 / 255).astype(np.uint16) for view in views]
    raw[0][1, 1] = 65535  # a stuck pixel
    assert np.abs(as_views(*raw)[1][..., 0] - views[1]).mean() < 3


def test_a_bayer_mosaic_gives_the_grey_pairs_result_and_is_named(bundle, caplog):
    views = [view * np.float32([1, 0.7, 0.4]) for view in shifted_pair(96, 160, 7)]
    rows, columns = np.indices((96, 160))
    mosaics = [view[rows, columns, rows % 2 + columns % 2].astype(np.uint8) for view in views]
    assert np.median(abs(nas3d.load(bundle)(*mosaics).disparity - 7)) < 0.3
    assert "Bayer" in caplog.text
    caplog.clear()
    nas3d.load(bundle)(*(view.mean(2).astype(np.uint8) for view in views))
    assert "Bayer" not in caplog.text


def raw_rig(path, width=741, height=500, yaw=1.0, **more):
    matrix = np.array([[0.8 * width, 0, width / 2], [0, 0.8 * width, height / 2], [0, 0, 1]])
    lenses = {"M1": matrix, "M2": matrix, "D1": np.zeros(5), "D2": np.zeros(5)}
    turn = cv2.Rodrigues(np.radians([0, yaw, 0]))[0]
    return opencv(path, **lenses, R=turn, T=np.array([-0.1, 0, 0]), **more), matrix, turn


@pytest.mark.parametrize("size", [(1080, 1920), (480, 854), (720, 960), (1024, 1280)])
def test_a_calibration_without_a_size_is_refused_for_other_views(tmp_path, size):
    calibration = read_calibration(raw_rig(tmp_path / "c.yml", 1280, 720)[0])
    assert calibration.rig((720, 1280))
    with pytest.raises(Nas3dError, match="made for views of about 720x1280"):
        calibration.rig(size)


def test_rectified_views_need_the_focal_length_that_they_were_rectified_to(tmp_path):
    file = raw_rig(tmp_path / "c.yml")[0]
    with pytest.raises(Nas3dError, match=r"no projection matrices.*--focal"):
        read_calibration(file).rig((500, 741), rectified=True)
    rig = read_calibration(file, 482, rectified=True).rig((500, 741), rectified=True)
    assert rig.depth(np.array(20)) == pytest.approx(2.41)


def test_views_are_not_rectified_twice(bundle, tmp_path):
    (left, right, *_), (file, matrix, turn) = motorcycle(), raw_rig(tmp_path / "c.yml")
    with pytest.raises(Nas3dError, match=r"rows agree as they are.*--rectified"):
        nas3d.load(bundle, calib=file)(left, right)
    raw = cv2.warpPerspective(right, matrix @ turn @ np.linalg.inv(matrix), (741, 500))
    assert nas3d.load(bundle, calib=file)(left, raw).trusted.any()


@pytest.mark.parametrize("focal", ["3.6", "16", "3.6mm"])
def test_a_focal_length_in_millimetres_is_refused(bundle, focal):
    with pytest.raises(Nas3dError, match=r"millimetres|in pixels"):
        nas3d.load(bundle, focal=focal, baseline="6cm")(*shifted_pair(96, 160, 8))


def test_one_wide_photograph_is_not_a_pair(bundle, tmp_path):
    cv2.imwrite(str(tmp_path / "wide.png"), motorcycle().left[100:400, :740])
    with pytest.raises(Nas3dError, match=r"wide\.png does not seem to be two views"):
        nas3d.load(bundle).predict_files([tmp_path / "wide.png"], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_crops_of_a_good_rig_raise_no_alarm(real_data):
    folder, rng = real_data / "rigs/oak_d_stills", np.random.default_rng(0)
    views = read_views(*(folder / f"bedroom_chair_{side}.png" for side in ("left", "right")))
    for _ in range(100):
        (top, left), (rows, columns) = rng.integers(0, 200, 2), rng.integers(120, 440, 2)
        crops = [view[top : top + rows, left : left + columns] for view in views]
        assert not ((finding := check_views(crops, 1, 192)) and finding.fatal), finding
