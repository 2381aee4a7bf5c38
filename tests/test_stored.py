"""What each format version stored opens in every later release. Never remake these files."""

import shutil

import pytest
from conftest import ROOT, shifted_pair, write_volume

import nas3d
from nas3d.artifacts.files import FORMAT_VERSION


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path):
    return shutil.copytree(ROOT / f"tests/stored/{request.param}", tmp_path / "stored")


def test_bundles_give_their_check_outputs_and_predict(stored):
    for bundle in (stored / "bundle", stored / "run/bundle"):
        assert nas3d.profile(bundle, backend="cpu")["latency"]["measured"]
    assert nas3d.load(stored / "bundle")(*shifted_pair(32, 64, 8)).disparity.shape == (32, 64)
    scan = write_volume(stored / "scan.nii", 0)
    assert nas3d.cam(stored / "run/bundle", scan, stored / "maps")["prediction"]


def test_a_run_extracts_and_reports(stored):
    manifest = nas3d.extract(stored / "model", run=stored / "run", latency="60s", backend="cpu")
    assert manifest["validation"] == pytest.approx(
        nas3d.load(stored / "run/bundle").manifest["validation"], abs=1e-3
    )
    nas3d.report(stored / "run", stored / "page.html")
    assert "synthetic" in (stored / "page.html").read_text()


def test_a_cohort_trains(stored):
    keys = {"steps": 4, "candidates": 1, "k_fold": "no", "report": "no", "batch_size": 4}
    result = nas3d.search("ct", stored / "new", data=stored / "run/cohort", **keys)
    assert result["cohort"]["scans"] == 30
    with pytest.raises(nas3d.Nas3dError, match="volume is fixed"):
        nas3d.search("ct", stored / "fine", data=stored / "run/cohort", volume="16x16x16", **keys)


def test_a_profile_serves_the_shipped_supernet(stored):
    manifest = nas3d.extract(stored / "model", profile=stored / "profile.json", arch="smallest")
    assert manifest["latency"]["size"] == [32, 64] and not manifest["latency"]["measured"]
