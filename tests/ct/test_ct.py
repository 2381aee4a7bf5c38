"""CT from scans to figures, through the verbs and commands."""

import json

import pytest
import torch
from conftest import (
    TINY_CT,
    WITHOUT_TORCH,
    assert_one_error,
    command,
    contents,
    curve,
    interrupt_after,
    invoke,
    labelled_scans,
    rows_of,
    write_csv,
    write_volume,
)

import nas3d
from nas3d import Nas3dError
from nas3d.artifacts.tensors import load_tensors
from nas3d.backends.registry import local_target, open_runner
from nas3d.extraction.onnx_graph import export_onnx
from nas3d.search_spaces import load_space


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    rows = labelled_scans(folder, patients=20, scans=2)
    write_csv(folder / "labels.csv", [[f"SECRET{patient}", *rest] for patient, *rest in rows])
    return folder


@pytest.fixture(scope="module")
def run(scans, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    nas3d.search("ct", folder, data=scans, labels=scans / "labels.csv", **TINY_CT)
    return folder


def assert_same_model(first, second):
    weights = [load_tensors(run / "bundle/weights.safetensors") for run in (first, second)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    for name in ("bundle/arch.json", "search/result.json"):
        assert (first / name).read_text() == (second / name).read_text()


def test_resuming_in_any_phase_gives_the_same_logits_and_weights(run, scans, tmp_path):
    settings = TINY_CT | {"data": scans, "labels": scans / "labels.csv"}
    for steps in (4, 5, 9):  # in the search, in a candidate, and in retraining
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            interrupt_after(patch, steps)
            nas3d.search("ct", tmp_path, **settings)
    nas3d.search("ct", tmp_path, **settings)
    assert_same_model(tmp_path, run)
    temperatures = curve(tmp_path / "search", "train/temperature")
    assert temperatures == curve(run / "search", "train/temperature")
    assert temperatures[7] < temperatures[1]


def test_test_labels_choose_nothing(tmp_path):
    rows = labelled_scans(tmp_path / "scans", patients=20)
    aucs = []
    for name, flip in (("true", {}), ("flipped", {"covid": "healthy", "healthy": "covid"})):
        sheet = [[*row, "train"] for row in rows[:14]]
        sheet += [
            [patient, path, flip.get(label, label), "test"] for patient, path, label in rows[14:]
        ]
        labels = write_csv(tmp_path / "scans/l.csv", sheet, ("patient", "path", "label", "split"))
        aucs.append(nas3d.search("ct", tmp_path / name, data=labels, **TINY_CT)["test"]["auc"])
    assert_same_model(tmp_path / "true", tmp_path / "flipped")
    assert aucs == [1, 0]


def test_prediction_equals_the_runs_own_and_needs_no_torch(run, tmp_path):
    tested = rows_of(run / "test_predictions.csv")[::-1]
    sources, out = [row["source"] for row in tested], tmp_path / "p.csv"
    result = command("predict", run / "bundle", *sources, "--out", out, script=WITHOUT_TORCH)
    assert result.returncode == 0, result.stderr
    rows = rows_of(out)
    assert list(rows[0]) == ["scan", "prediction", "p_healthy", "p_covid"]
    assert [row["scan"] for row in rows] == sources
    for row, expected in zip(rows, tested, strict=True):
        assert float(row["p_covid"]) == pytest.approx(float(expected["p_covid"]), abs=1e-4)
    assert_one_error(command("predict", run / "bundle", sources[0], "--out", out), "--overwrite")


def test_one_bad_scan_is_named_and_the_others_are_predicted(run, scans, tmp_path):
    sources = [tmp_path / "gone.nii", scans / "P000-0.nii.gz"]
    result = command("predict", run / "bundle", *sources, "--out", tmp_path / "p.csv")
    assert result.returncode == 1
    assert "1 of 2 scans have no prediction" in result.stderr
    bad, good = rows_of(tmp_path / "p.csv")
    assert (bad["prediction"], good["error"]) == ("", "")
    assert "gone.nii does not exist" in bad["error"]


def test_evaluate_never_scores_a_patient_that_the_model_met(run, scans, tmp_path):
    rows = [list(row.values()) for row in rows_of(scans / "labels.csv")]
    met = next(row for row in rows_of(run / "cohort/accounts.csv") if row["split"] == "val")
    rows.append([met["patient"], str(write_volume(tmp_path / "later.nii", 77)), met["label"]])
    arguments = ("--data", scans, "--labels", write_csv(tmp_path / "l.csv", rows))
    result = command("evaluate", run / "bundle", *arguments, "--json", script=WITHOUT_TORCH)
    figures = json.loads(result.stdout)
    assert (figures["scans"], figures["n"], figures["left_out_as_seen"]) == (8, 4, 33)
    tested = json.loads((run / "result.json").read_text())["test"]
    del tested["thresholds"], tested["predictions_checksum"]
    assert {name: figures[name] for name in tested} == tested
    assert nas3d.evaluate(run / "bundle", run / "cohort")["scans"] == 8
    assert "true covid: called" in command("evaluate", run / "bundle", *arguments).stdout


def test_a_bundle_names_no_patient_and_no_path(run, scans):
    for data in contents(run / "bundle").values():
        for secret in (b"SECRET", b"P000", bytes(scans), bytes(run)):
            assert secret not in data


def test_a_small_cohort_of_three_classes_is_cross_validated(tmp_path):
    for index in range(15):
        write_volume(tmp_path / f"scans/{'abc'[index % 3]}/{index}.nii", index, index % 3)
    settings = [f"{key}={value}" for key, value in (TINY_CT | {"k_fold": "auto"}).items()]
    arguments = ("search", "ct", f"data={tmp_path}/scans", *settings, "--out", tmp_path / "run")
    assert "over 5 of 5 folds" in invoke(*arguments).stdout
    test = json.loads(invoke(*arguments, "--json").stdout)["test"]
    assert (test["n"], test["positive"], len(test["confusion"])) == (15, None, 3)
    assert len({row["source"] for row in rows_of(tmp_path / "run/test_predictions.csv")}) == 15


def test_extraction_reuses_the_winner_or_says_that_it_retrains(run, tmp_path, caplog):
    winner = nas3d.extract(tmp_path / "roomy", run=run, latency="60s")
    assert (tmp_path / "roomy/model.onnx").read_bytes() == (run / "bundle/model.onnx").read_bytes()
    assert not caplog.text
    tight = nas3d.extract(tmp_path / "tight", run=run, params=winner["params"] - 1)
    assert tight["params"] < winner["params"]
    assert "one is trained now" in caplog.text
    with pytest.raises(Nas3dError, match="fixed in its search"):
        nas3d.extract(tmp_path / "sized", run=run, latency="60s", size="64x64")


@pytest.mark.parametrize("strategy", ["random", "elastic"])
def test_the_other_strategies_work_on_ct(run, tmp_path, strategy):
    nas3d.search("ct", tmp_path / "run", data=run / "cohort", strategy=strategy, **TINY_CT)
    assert nas3d.extract(tmp_path / "model", run=tmp_path / "run", params="1M")["task"] == "ct"


@pytest.mark.parametrize(
    ("name", "millions"),
    [("covidnet3d_s", None), ("resnet3d101", 85.2), ("densenet3d121", 11.2), ("mc3_18", 11.5)],
)
def test_the_published_networks_export(name, millions):
    space = load_space(name, {"classes": 2, "size": (8, 32, 32)})
    volumes = torch.rand(8, 1, 8, 32, 32, generator=torch.manual_seed(0))
    network = space.extract(space.largest(), [volumes], lambda net, batch: net(batch))
    if millions:
        assert sum(p.numel() for p in network.parameters()) / 1e6 == pytest.approx(
            millions, abs=0.1
        )
    else:
        assert [len(options) for options in space.choices.values()] == [8] * 21
    model = export_onnx(network, {"volume": volumes[:1]}, ("logits", "cam"))
    logits, maps = open_runner(model, local_target("cpu"))({"volume": volumes[:1].numpy()}).values()
    expected = network(volumes[:1]).logits.detach().numpy()
    assert logits == pytest.approx(expected, abs=2e-3)
    assert maps.mean((2, 3, 4)) == pytest.approx(logits, abs=1e-4)


def test_covidnet3d_learns_through_its_search_and_retraining(scans, tmp_path):
    keys = TINY_CT | {"space": "covidnet3d_s", "volume": "8x16x16", "steps": 12, "candidates": 1}
    keys |= {"data": scans / "labels.csv", "batch_size": 8, "learning_rate": 5e-3}
    assert nas3d.search("covidnet3d", tmp_path, **keys)["test"]["auc"] == 1
