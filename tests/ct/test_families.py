"""The default CT search, among families of networks."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import (
    TINY_FAMILIES,
    WITHOUT_TORCH,
    command,
    interrupt_after,
    labelled_scans,
    rows_of,
    write_csv,
)

import nas3d
from nas3d import Nas3dError
from nas3d.artifacts.bundle import Bundle
from nas3d.artifacts.tensors import load_tensors
from nas3d.ct.cam.geometry import Geometry
from nas3d.ct.cam.occlusion import Probe, check_maps
from nas3d.ct.families.contest import Contest, family_task
from nas3d.ct.families.members import Member, kept, ranked
from nas3d.ct.families.patches import turned
from nas3d.ct.heads import Head
from nas3d.ct.lesions import LesionSheet
from nas3d.ct.scans.files import read_scan
from nas3d.ct.scans.nifti import write_nifti
from nas3d.ct.scans.phantoms import phantom
from nas3d.ct.scans.scan import Scan
from nas3d.search_spaces import load_space
from nas3d.search_spaces.ct_families import pooling
from nas3d.search_spaces.slice_ct import slice_counts
from nas3d.train.config import Config
from nas3d.train.finished import TrainedRun


@pytest.fixture(scope="module")
def sheet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    return write_csv(folder / "labels.csv", labelled_scans(folder, patients=20))


@pytest.fixture(scope="module")
def run(sheet, encoder_weights, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    keys = TINY_FAMILIES | {"space_options": {"weights": encoder_weights}, "precision": "fp32"}
    return folder, nas3d.search("ct", folder, data=sheet, **keys)


def test_every_family_is_tried_and_the_least_loss_wins(run):
    (verdict,) = run[1]["search"]
    assert {row["family"] for row in verdict["candidates"]} == {"whole", "local", "slices"}
    scores = [row["log_loss"] + row["log_loss_error"] for row in verdict["candidates"]]
    assert scores == sorted(scores)
    assert run[1]["arch"]["family"] == verdict["candidates"][0]["family"]
    assert sum(verdict["votes"].values()) == pytest.approx(1)
    assert run[1]["test"]["auc"] == 1
    assert not (run[0] / "cache").exists()


def test_the_bundle_gives_the_tested_probabilities_without_torch(run, tmp_path):
    tested, out = rows_of(run[0] / "test_predictions.csv"), tmp_path / "p.csv"
    sources = [row["source"] for row in tested]
    result = command("predict", run[0] / "bundle", *sources, "--out", out, script=WITHOUT_TORCH)
    assert result.returncode == 0, result.stderr
    for row, expected in zip(rows_of(out), tested, strict=True):
        assert float(row["p_covid"]) == pytest.approx(float(expected["p_covid"]), abs=3e-3)


def test_a_budget_takes_a_smaller_trained_network_or_is_refused(run, tmp_path):
    small = nas3d.extract(tmp_path / "small", run=run[0], params="1M")
    assert small["params"] <= 10**6
    assert small["family"] != "slices"
    with pytest.raises(Nas3dError, match="cannot be met: the run's fastest network"):
        nas3d.extract(tmp_path / "none", run=run[0], params="10")


def test_offline_the_search_goes_on_and_resumes_to_the_same_bundle(sheet, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: 1 / 0)
    keys = TINY_FAMILIES | {"data": sheet}
    whole = nas3d.search("ct", tmp_path / "whole", **keys)
    assert "could not be fetched" in whole["search"][0]["skipped"]["slices"]
    for steps in (4, 5, 8):  # while mining, in another family's trial, and later
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            interrupt_after(patch, steps)
            nas3d.search("ct", tmp_path / "parts", **keys)
    nas3d.search("ct", tmp_path / "parts", **keys)
    for network in ("bundle/weights.safetensors", "network-1/network.safetensors"):
        weights = [load_tensors(tmp_path / name / network) for name in ("whole", "parts")]
        torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_test_labels_choose_nothing(tmp_path, encoder_weights):
    rows, aucs = labelled_scans(tmp_path / "scans", patients=20), []
    keys = TINY_FAMILIES | {"space_options": {"weights": encoder_weights}, "steps": 4}
    for name, flip in (("true", {}), ("flipped", {"covid": "healthy", "healthy": "covid"})):
        sheet = [[*row, "train"] for row in rows[:14]]
        sheet += [[who, path, flip.get(label, label), "test"] for who, path, label in rows[14:]]
        labels = write_csv(tmp_path / "scans/l.csv", sheet, ("patient", "path", "label", "split"))
        aucs.append(nas3d.search("ct", tmp_path / name, data=labels, **keys)["test"]["auc"])
    models = [(tmp_path / name / "bundle/model.onnx").read_bytes() for name in ("true", "flipped")]
    assert models[0] == models[1]
    assert sum(aucs) == 1


def test_with_folds_the_bundle_joins_them_all_and_has_seen_every_patient(sheet, tmp_path):
    keys = TINY_FAMILIES | {"k_fold": True, "pinned": {"family": "whole"}, "steps": 6}
    result = nas3d.search("ct", tmp_path / "run", data=sheet, **keys)
    assert (result["test"]["patients"], len(result["search"])) == (20, 5)
    members = Bundle.open(tmp_path / "run/bundle").manifest["members"]
    assert len(members) == sum(len(verdict["votes"]) for verdict in result["search"]) >= 5
    with pytest.raises(Nas3dError, match="20 are of patients that the model was trained"):
        nas3d.evaluate(tmp_path / "run/bundle", sheet)


def test_a_random_search_keeps_its_one_best_draw(sheet, tmp_path):
    keys = TINY_FAMILIES | {"strategy": "random", "steps": 4}
    (verdict,) = nas3d.search("ct", tmp_path, data=sheet, **keys)["search"]
    assert (len(verdict["candidates"]), list(verdict["votes"].values())) == (2, [1])


def member(family, logits):
    arch = {"family": family, "window": "wide", "local.voxel": "medium"}
    pairs = np.c_[-logits, logits] / 2
    return Member(family, arch, 1, 0, 1, [0, 0], list(range(len(logits))), pairs.tolist())


def test_an_ensemble_keeps_near_ties_and_drops_the_clearly_worse():
    rng, labels = np.random.default_rng(0), np.arange(200) % 2
    good, twin, bad = (gap * (2 * labels - 1) + rng.normal(0, 2, 200) for gap in (2, 2, 0.2))
    members = [member("whole", bad), member("local", good), member("slices", twin)]
    votes = kept(ranked(members, labels, np.arange(200)))
    assert {own.family: weight for own, weight in votes} == {"local": 0.5, "slices": 0.5}


@pytest.mark.parametrize(
    ("gaps", "due"),
    [
        ((2, 2), {"whole": 330, "local": 270}),
        ((2, 0.2), {"local": 600}),
        ((0.3, 0.25), {"local": 600}),
    ],
    ids=["a tie", "a clear lead", "a tie near chance"],
)
def test_families_that_tie_get_equal_time_if_they_have_learnt(gaps, due, monkeypatch):
    monkeypatch.setattr(Contest, "_left", 600)
    labels = np.arange(200) % 2
    scans = SimpleNamespace(labels=labels, patients=np.arange(200))
    task = SimpleNamespace(scans=scans, cohort=SimpleNamespace(classes="ab"))
    contest = Contest(task, None, None, Config(minutes=15), {}, 0, 0, {}, [], {})
    noise = np.random.default_rng(0).normal(0, 0.5, 200)
    local, whole = (gap * (2 * labels - 1 + noise) for gap in gaps)
    contest.members = [member("local", local), member("whole", whole)]
    contest.members.append(replace(contest.members[0], seconds=60))
    assert [(found.family, seconds) for found, seconds in contest._due()] == list(due.items())


def test_pooling_leaves_voxels_that_are_near_to_cubes():
    assert pooling((112, 128, 144), (2.5, 2.5, 2.44), 480_000) == [2, 2, 2]
    assert pooling((32, 256, 256), (5, 0.9, 0.9), 480_000) == [1, 3, 3]
    assert pooling((8, 12, 12), (1, 1, 1), 480_000) == [1, 1, 1]


@pytest.mark.parametrize("size", [(20, 24, 28), (6, 130, 160)])
def test_a_slice_map_adds_up_to_its_logits(size):
    space = load_space("ct_families", {"classes": 3, "size": size})
    for weight in space.supernet.parameters():
        weight.data.normal_(0, 0.1)
    network = space.extract(space.largest(), [], None)
    logits, maps = network(torch.rand(1, 1, *size))
    assert list(maps.shape[2:]) == (slice_counts(size) if size[0] == 20 else [6, 4, 5])
    torch.testing.assert_close(maps.sum((2, 3, 4)), logits, atol=1e-3, rtol=1e-3)


def test_a_local_cell_depends_only_on_the_voxels_around_it():
    space = load_space("ct_families", {"classes": 2, "size": (24, 24, 24)})
    network = space.extract(space.largest() | {"family": "local"}, [], None)
    volume = torch.rand(1, 1, 24, 24, 24, requires_grad=True)
    network(volume).maps[0, 1, 2, 3, 4].backward()
    seen = volume.grad[0, 0].nonzero()
    assert (seen.amin(0).tolist(), seen.amax(0).tolist()) == ([3, 7, 11], [13, 17, 21])


def test_turned_patches_keep_their_centre_within_the_jitter():
    bags = torch.zeros(16, 1, 15, 15, 15)
    bags[..., 6:9, 6:9, 6:9] = 1
    patches = turned(np.random.default_rng(0), bags, (5, 5, 5), np.array([2, 2, 2]), freely=True)
    for patch in patches[:, 0].numpy():
        centre = np.average(np.indices(patch.shape).reshape(3, -1), 1, patch.ravel())
        assert np.linalg.norm(centre - 5) < 3.6


def test_a_small_lesion_is_found_from_scan_labels_alone(phantom_run, tmp_path):
    assert json.loads((phantom_run / "result.json").read_text())["test"]["auc"] > 0.9
    manifest = Bundle.open(phantom_run / "bundle").manifest
    assert manifest["map_check"]["passed"]
    assert manifest["voxel"] == pytest.approx([5.3, 4, 4.7], abs=0.1)
    labels, lesions = [], []
    for index in range(8):
        scan, mask = phantom(np.random.default_rng([99, index]), index > 1, small=True)
        write_nifti(tmp_path / f"{index}.nii", scan.voxels, scan)
        labels.append([f"p{index}", f"{index}.nii", ("healthy", "lesion")[index > 1]])
        if mask.any():
            place = np.argwhere(mask).mean(0) @ scan.axes_mm
            lesions.append([f"p{index}", *map(str, place + np.array([0, 0, 60 * (index == 7)]))])
    marks = write_csv(tmp_path / "marks.csv", lesions, ("patient", "x", "y", "z"))
    sheet = write_csv(tmp_path / "labels.csv", labels)
    maps = nas3d.evaluate(phantom_run / "bundle", sheet, lesions=marks)["maps"]
    assert (maps["scans"], maps["peak_at_lesion"]) == (6, pytest.approx(5 / 6, abs=1e-3))


def test_coordinates_slices_and_masks_mark_the_same_place_in_a_turned_scan(tmp_path):
    voxels = np.random.default_rng(0).normal(-500, 50, (10, 30, 40)).astype(np.float32)
    scan = Scan(voxels, np.array([[0, 0, -3.0], [2, 0, 0], [0, -2, 0]]), np.array([5.0, 6, 7]))
    mask = np.zeros_like(voxels)
    mask[2, 19:22, 7:10] = 1
    write_nifti(tmp_path / "mask.nii", mask, scan)
    x, y, z = scan.origin_mm + (2, 20, 8) @ scan.axes_mm
    peak = np.argwhere(scan.upright(mask)).mean(0)
    for header, row in ((["x", "y", "z"], [x, y, z]), (["slice"], [3]), (["mask"], ["mask.nii"])):
        sheet = write_csv(tmp_path / "marks.csv", [["049", *map(str, row)]], ["patient", *header])
        (mark,) = LesionSheet(sheet, [("a.nii", "49")]).marks(0, scan)
        assert mark.holds(peak, scan.spacing)
        assert not mark.holds(peak - (5, 0, 0), scan.spacing)
    write_csv(sheet, [["49", "11"]], ["patient", "slice"])
    with pytest.raises(Nas3dError, match="row 2 is not a lesion: it lies outside its scan"):
        LesionSheet(sheet, [("a.nii", "49")]).marks(0, scan)


def test_marks_decide_which_cells_a_local_network_learns_from(sheet, tmp_path):
    rows = [row for row in rows_of(sheet) if row["label"] == "covid"]
    marks = write_csv(tmp_path / "m.csv", [[r["patient"], "8"] for r in rows], ["patient", "slice"])
    keys = TINY_FAMILIES | {"pinned": {"family": "local"}, "steps": 2, "lesions": marks}
    nas3d.search("ct", tmp_path / "run", data=sheet, **keys)
    trained = TrainedRun.open(tmp_path / "run")
    local = family_task(trained.task, trained.space.largest() | {"family": "local"}, trained.config)
    centres = np.array([[1, 5, 5], [7, 5, 5]])
    for scan, label in enumerate(local.scans.labels):
        marked = label and local.scans.splits[scan] != "test"
        outside = np.broadcast_to(local.outside_marks(scan, centres, np.full(3, 2)), 2)
        assert (outside > 0).tolist() == [bool(marked), False]
    shutil.copy(sheet, marks)
    with pytest.raises(Nas3dError, match="other data"):
        nas3d.search("ct", tmp_path / "run", data=sheet, **keys)


@pytest.mark.parametrize("misplaced", [False, True])
def test_a_map_that_fails_the_runs_check_is_never_shown(misplaced):
    def graph(feeds):
        cells = feeds["volume"].reshape(6, 4, 6, 4, 6, 4).mean((1, 3, 5)) - 0.2
        maps = np.roll(cells, 3 * misplaced, 0)
        return {"logits": np.array([[0, cells.max()]]), "cam": np.stack([0 * maps, maps])[None]}

    volume = np.full((24, 24, 24), 0.1, np.float32)
    volume[4:8, 12:16, 16:20] = 1
    head = Head(["a", "b"], "b", None, Geometry([4] * 3, [1.5] * 3), "logits", "cam", (), "local")
    check = check_maps(graph, head, [(volume, 1)] * 4)
    assert check["passed"] is not misplaced
    head = Head(**vars(head) | {"map_check": check})
    shown = Probe(graph, head, volume, 1).faithful_map(macs=1)
    assert shown.method == ("occlusion" if misplaced else "cam")
    assert volume[tuple(shown.peak(volume.shape))] == 1


def test_a_map_of_one_cell_gives_way_to_occlusion():
    def graph(feeds):
        logits = np.array([[0, feeds["volume"].mean()]])
        return {"logits": logits, "cam": logits.reshape(1, 2, 1, 1, 1)}

    volume = np.ones((12, 12, 12), np.float32)
    head = Head(["a", "b"], "b", None, Geometry([12] * 3, [5.5] * 3), "logits", "cam", (), "whole")
    assert Probe(graph, head, volume, 1).faithful_map(macs=1).method == "occlusion"


def test_reading_a_scan_back_gives_its_map_in_steps(tmp_path):
    scan = Scan(np.linspace(0, 1, 24, dtype=np.float32).reshape(2, 3, 4), np.eye(3), np.zeros(3))
    write_nifti(tmp_path / "map.nii.gz", scan.voxels, scan, steps=1000)
    assert read_scan(tmp_path / "map.nii.gz").voxels == pytest.approx(scan.voxels, abs=1e-3)
