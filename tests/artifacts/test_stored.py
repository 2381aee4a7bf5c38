"""What each format version stored opens in every later release. Never remake these files."""

import json
import shutil

import numpy as np
import pytest
from conftest import ROOT, TINY, shifted_pair

import nas3d
from nas3d.artifacts.files import FORMAT_VERSION
from nas3d.artifacts.run import read_scores
from nas3d.ct.scans.nifti import write_nifti
from nas3d.ct.scans.phantoms import phantom


@pytest.fixture(params=[1, 2])
def stored(request, tmp_path):
    return shutil.copytree(ROOT / f"tests/stored/{request.param}", tmp_path / "stored")


def test_bundles_give_their_check_outputs_and_predict(stored):
    for bundle in (stored / "bundle", stored / "run/bundle"):
        assert nas3d.profile(bundle, backend="cpu")["latency"]["measured"]
    assert nas3d.load(stored / "bundle")(*shifted_pair(32, 64, 8)).disparity.shape == (32, 64)
    chest = phantom(np.random.default_rng(9), lesion=True)[0]
    write_nifti(scan := stored / "scan.nii", chest.voxels, chest)
    assert nas3d.cam(stored / "run/bundle", scan, stored / "maps")["prediction"]


def test_a_run_extracts_and_reports(stored):
    manifest = nas3d.extract(stored / "model", run=stored / "run", latency="60s", backend="cpu")
    before = nas3d.load(stored / "run/bundle").manifest["validation"]
    assert {name: manifest["validation"][name] for name in before} == pytest.approx(
        before, abs=1e-3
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


@pytest.mark.parametrize("stored", [2], indirect=True)
def test_a_run_of_families_gives_its_ensemble_again(stored):
    run, chest = stored / "families_run", phantom(np.random.default_rng(9), True, small=True)[0]
    write_nifti(scan := stored / "scan.nii", chest.voxels, chest)
    nas3d.extract(stored / "model", run=run, params="1M", backend="cpu")
    before, now = (nas3d.load(bundle)(scan) for bundle in (run / "bundle", stored / "model"))
    assert now.probabilities == pytest.approx(before.probabilities, abs=1e-4)
    nas3d.report(run, stored / "page.html")
    assert "the local network" in (stored / "page.html").read_text()


# Format 3 differs from 2 only for thick slices.
@pytest.mark.parametrize("stored", range(3, FORMAT_VERSION + 1), indirect=True)
def test_a_bundle_for_thick_slices_sees_a_scan_as_it_did(stored):
    assert nas3d.profile(stored / "bundle", backend="cpu")["latency"]["measured"]
    found = nas3d.load(stored / "bundle")(stored / "scan.nii.gz")
    assert found.volume == pytest.approx(np.load(stored / "volume.npy"), abs=1e-3)


# Later formats store these as format 1 did.
first_format = pytest.mark.parametrize("stored", [1], indirect=True)


@first_format
@pytest.mark.parametrize("name", ["stereo_run", "adapted_run"])
def test_a_stereo_run_gives_the_subnet_that_it_scored(stored, name):
    run, shape = stored / name, {"size": "32x64", "max_disparity": 16}
    result = json.loads((run / "result.json").read_text())
    arch, scored = read_scores(run)[1]["arch"], result.get("after", result)["largest"]
    arch |= {"resolution": 1} if "after" in result else {}
    manifest = nas3d.extract(stored / "model", run=run, arch=arch, backend="cpu", **shape)
    assert manifest["validation"]["bad2"] == pytest.approx(scored["bad2"], abs=0.5)
    assert "refine.confidence" not in nas3d.choices(run)


@first_format
def test_probes_make_a_profile_that_serves(stored):
    nas3d.profile(stored / "probes", out=stored / "new.json", backend="cpu")
    manifest = nas3d.extract(stored / "model", profile=stored / "new.json", arch="smallest")
    assert manifest["latency"]["size"] == [32, 64]


def test_an_architecture_is_extracted_again(stored):
    arch = stored / "bundle/arch.json"
    manifest = nas3d.extract(stored / "model", arch=arch, size="32x64", max_disparity=16)
    assert manifest["params"] == nas3d.load(stored / "bundle").manifest["params"]


@first_format
def test_an_earlier_run_is_trained_on_with_its_own_choices_or_with_the_new_ones(stored):
    for grow in (False, True):
        keys = TINY | {"start": stored / "stereo_run", "steps": 1, "scored_subnets": 2}
        nas3d.search("stereo", stored / str(grow), **keys, grow=grow)
        assert ("refine.confidence" in nas3d.choices(stored / str(grow))) == grow
