"""The focal family, on scans with slices large enough for it."""

import numpy as np
import pytest
import torch
from conftest import TINY_FAMILIES, rows_of, write_csv

import nas3d
from nas3d.ct.families.blots import with_blots
from nas3d.ct.families.members import Member
from nas3d.ct.families.verdict import votes_of
from nas3d.ct.preprocessing import Preprocessing, Survey
from nas3d.ct.scans.nifti import write_nifti
from nas3d.ct.scans.scan import Scan
from nas3d.search_spaces.focal_ct import CHANNELS, HEADS, FocalHead


def thick_scan(voxels, step=5.0):
    return Scan(voxels.astype(np.float32), np.diag([1, 1, step])[::-1], np.zeros(3))


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Every other scan has a bright square on one slice."""
    folder, rng, rows, marks = tmp_path_factory.mktemp("thick"), np.random.default_rng(0), [], []
    for number in range(20):
        voxels = rng.normal(30, 2, (8, 128, 128))
        voxels[:, :2], voxels[:, -2:] = -40, 200
        if number % 2:
            z, y, x = rng.integers((0, 10, 10), (8, 90, 90))
            voxels[z, y : y + 28, x : x + 28] += 40
            marks.append([f"p{number}", str(z + 1)])
        write_nifti(folder / f"{number}.nii", voxels, thick_scan(voxels))
        rows.append([f"p{number}", f"{number}.nii", ("normal", "bleed")[number % 2]])
    write_csv(folder / "marks.csv", marks, ("patient", "slice"))
    return write_csv(folder / "labels.csv", rows)


def test_it_finds_a_spot_from_scan_labels_and_its_bundle_agrees(cohort, encoder_weights, tmp_path):
    keys = TINY_FAMILIES | {"space_options": {"weights": encoder_weights}, "precision": "fp32"}
    keys |= {"pinned": {"family": "focal"}, "steps": 100, "window": (-40, 200)}
    del keys["volume"]
    result = nas3d.search("ct", tmp_path, data=cohort, **keys)
    assert result["search"][0]["candidates"][0]["auc"] > 0.9
    model = nas3d.load(tmp_path / "bundle")
    slices = {row["patient"]: int(row["slice"]) for row in rows_of(cohort.parent / "marks.csv")}
    for row in rows_of(tmp_path / "test_predictions.csv"):
        found = model(row["source"])
        assert found.probabilities["bleed"] == pytest.approx(float(row["p_bleed"]), abs=0.01)
        if row["label"] == "bleed":
            assert found.outputs["cam"][0, 1].max((1, 2)).argmax() + 1 == slices[row["patient"]]
    assert model.manifest["map_geometry"]["strides"] == [1, 16, 16]
    assert model.manifest["map_check"]["passed"]


@pytest.mark.parametrize(("weight", "lead"), [(0.5, "focal"), (0.1, "slices")])
def test_focal_heads_make_the_map_if_they_count_for_enough(tmp_path, weight, lead):
    for family in ("slices", "focal"):
        Member(family, {"family": family, "window": "wide"}, 1, 0, 1, [0, 0], [], []).save(tmp_path)
    votes = votes_of(tmp_path, [{"votes": {"slices": 1 - weight, "focal": weight}}])
    assert votes[0][0].family == lead


def test_blots_change_tissue_only_and_say_where():
    picture = np.zeros((128, 128), np.float32)
    picture[:, 64:] = 0.5
    blotted, changed = with_blots(np.random.default_rng(0), picture)
    assert changed.any() and not blotted[:, :64].any()
    assert np.abs(blotted - picture)[~changed].max() < 0.05 < np.abs(blotted - picture).max()


@pytest.mark.parametrize("step", [4.3, 5.6])
def test_thick_slices_are_kept_whole_and_none_is_lost(step):
    def scan(step, bright):
        voxels = np.full((9, 16, 16), 10.0)
        voxels[bright], voxels[:, 0, 0] = 90, 0
        return thick_scan(voxels, step)

    steps = Preprocessing.fit([Survey.of(scan(5, 0))], (10, 90))
    for other in (scan(step, bright) for bright in range(9)):
        values = steps.to_grid(other, Survey.of(other))[:, 8, 8]
        assert values.any() and set(values.tolist()) <= {0, 0.5, 1}


def test_a_head_scores_its_own_cells_as_it_would_among_all():
    head, cells = FocalHead(3, healthy=True), torch.randn(HEADS, 7, CHANNELS)
    torch.nn.init.normal_(head.weight)
    among_all = torch.stack([head.scores(own)[number] for number, own in enumerate(cells)])
    torch.testing.assert_close(head.own_scores(cells), among_all)
