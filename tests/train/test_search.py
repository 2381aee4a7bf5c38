"""The trainer, through `nas3d.search` and the command."""

import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import (
    ROOT,
    TINY,
    assert_same_run,
    command,
    contents,
    curve,
    interrupt_after,
    plain_folder,
    words,
)

import nas3d
from nas3d import Nas3dError
from nas3d.artifacts.files import locked
from nas3d.artifacts.run import CHECKPOINT, Record
from nas3d.artifacts.tensors import load_tensors
from nas3d.pipelines import plan
from nas3d.stereo.exporter import USUAL_SIZE
from nas3d.stereo.task import StereoTask
from nas3d.train.config import fresh_space, load_config
from nas3d.train.elastic import Sandwich
from nas3d.train.schedule import Moment
from nas3d.train.trainer import Trainer


def test_ctrl_c_then_resume_gives_the_same_weights_and_rates(tiny_run, tmp_path, monkeypatch):
    interrupt_after(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        nas3d.search("stereo", tmp_path, **TINY)
    assert load_tensors(tmp_path / CHECKPOINT)["count/steps"].tolist() == [2, 0]
    with pytest.raises(Nas3dError, match="not finished"):
        nas3d.extract(tmp_path / "bundle", run=tmp_path, arch="smallest")
    nas3d.search("stereo", tmp_path, **TINY | {"workers": 1})
    assert_same_run(tmp_path, tiny_run)
    rates = curve(tmp_path, "train/learning_rate")
    assert rates == curve(tiny_run, "train/learning_rate")
    assert list(rates) == [1, 2, 3, 4]
    assert rates[4] < rates[2]
    assert 4 in curve(tmp_path, "validation/bad2/largest")


def test_a_killed_run_resumes_exactly(tiny_run, tmp_path, capsys):
    killer = (
        "import os, signal, nas3d.train.trainer as t, nas3d.__main__ as cli\n"
        "t.CHECKPOINT_SECONDS, step = 0, t.Trainer.step\n"
        "def doomed(self, *a):\n"
        "    loss = step(self, *a)\n"
        "    return os.kill(os.getpid(), signal.SIGKILL) if self.done == 3 else loss\n"
        "t.Trainer.step = doomed\n"
        "cli.main()"
    )
    arguments = ("stereo", *words(), "--out", tmp_path / "run", "--json")
    assert command("search", *arguments, script=("-c", killer)).returncode == -signal.SIGKILL
    assert nas3d.search("stereo", tmp_path / "run", **TINY)["steps"] == 4
    assert re.search("2/4.*left", capsys.readouterr().err)
    assert_same_run(tmp_path / "run", tiny_run)


def test_ctrl_c_ends_the_command_without_a_traceback(tmp_path):
    arguments = [sys.executable, "-m", "nas3d", "search", "stereo", *words(steps=10**6)]
    with subprocess.Popen([*arguments, "--out", tmp_path], stderr=subprocess.PIPE) as process:
        seen = b""
        while b"training" not in seen:
            more = process.stderr.read1()
            assert more
            seen += more
        process.send_signal(signal.SIGINT)
        message = process.stderr.read().decode()
    assert process.returncode == 130
    assert "the same command resumes" in message
    assert "Traceback" not in message


def test_an_infinite_loss_stops_the_run_and_changes_nothing(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after(patch, 1)
        nas3d.search("stereo", tmp_path / "one-step", **TINY)

    loss, step = StereoTask.loss, Trainer.step

    def spoilt(self, *arguments):
        if self.done == 1:
            monkeypatch.setattr(StereoTask, "loss", lambda *given: loss(*given) * torch.inf)
        return step(self, *arguments)

    monkeypatch.setattr(Trainer, "step", spoilt)
    with pytest.raises(Nas3dError, match="not finite at step 2"):
        nas3d.search("stereo", tmp_path / "run", **TINY)
    kept, good = (load_tensors(tmp_path / name / CHECKPOINT) for name in ("run", "one-step"))
    torch.testing.assert_close(kept, good, atol=0, rtol=0)


def test_a_crop_without_labels_is_skipped_and_counted(tmp_path, monkeypatch):
    make = StereoTask.training_batch

    def unlabelled_second(self, step, half=None):
        batch = make(self, step)
        return batch | {"disparity": batch["disparity"] * np.nan} if step == 1 else batch

    monkeypatch.setattr(StereoTask, "training_batch", unlabelled_second)
    assert nas3d.search("stereo", tmp_path, **TINY)["skipped_steps"] == 1
    assert list(curve(tmp_path, "train/loss")) == [1, 3, 4]


def test_training_lowers_the_validation_error(tmp_path):
    keys = TINY | {
        "batch_size": 2,
        "validation_scenes": 6,
        "calibration_batches": 3,
        "scored_subnets": 2,
        "random_subnets": 0,
    }
    before, after = (
        nas3d.search("stereo", tmp_path / str(steps), **keys | {"steps": steps})
        for steps in (4, 80)
    )
    for name in ("smallest", "largest"):
        assert after[name]["epe"] < 0.8 * before[name]["epe"]


def test_minutes_become_steps_once(tmp_path, monkeypatch, caplog):
    settings = TINY | {"steps": None, "minutes": 60}
    monkeypatch.setattr(plan, "_rehearse", lambda *_: (1000.0, 1.0))
    assert nas3d.search("stereo", tmp_path / "run", **settings)["steps"] == 3
    assert "allows only 3 steps" in caplog.text
    monkeypatch.setattr(plan, "_rehearse", lambda *_: (5000.0, 1.0))
    assert nas3d.search("stereo", tmp_path / "run", **settings)["steps"] == 3
    with pytest.raises(Nas3dError, match="leaves no time to train"):
        nas3d.search("stereo", tmp_path / "other", **settings)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_run_is_never_continued_under_other_settings(tiny_run, tmp_path):
    before = contents(tiny_run)
    with pytest.raises(Nas3dError, match="'stepz'"):
        nas3d.search("stereo", tiny_run, stepz=3)
    with pytest.raises(Nas3dError, match="started with seed=0, not 1"):
        nas3d.search("stereo", tiny_run, **TINY | {"seed": 1})
    with pytest.raises(Nas3dError, match="other data"):
        nas3d.search("stereo", tiny_run, **TINY | {"data": plain_folder(tmp_path, 2)})
    assert contents(tiny_run) == before
    with locked(tiny_run), pytest.raises(Nas3dError, match="in use"):
        nas3d.search("stereo", tiny_run, **TINY)


def test_a_space_of_another_task_is_refused(tmp_path):
    with pytest.raises(Nas3dError, match="mc3_18 is not one for this task"):
        nas3d.search("stereo", tmp_path / "run", **TINY | {"space": "mc3_18"})


def test_gumbel_search_works_on_stereo_too(tmp_path, monkeypatch):
    monkeypatch.setattr("nas3d.stereo.exporter.USUAL_SIZE", USUAL_SIZE)  # as users have it
    result = nas3d.search("stereo", tmp_path, **TINY | {"strategy": "gumbel", "candidates": 2})
    assert result["arch"]["resolution"] == 1
    assert nas3d.load(tmp_path / "bundle").size == (384, 768)


def test_the_subnets_of_a_step_share_its_drawn_option():
    config, task = load_config("stereo", {"drawn": {"resolution": [0.5, 0.75]}})
    sandwich = Sandwich(fresh_space(config, task), task, config)
    steps = [sandwich.archs(np.random.default_rng(seed), Moment(0)) for seed in range(8)]
    seen = {tuple(arch["resolution"] for arch in ends + others) for ends, others in steps}
    assert seen == {(0.5,) * 3, (0.75,) * 3}
    assert sandwich.watched()["largest"]["resolution"] == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"drawn": {"resolution": [0.5, 0.3]}}, r"drawn: 'resolution' is 0\.3"),
        ({"drawn": {"resolution": []}}, "at least one option"),
        ({"drawn": {"resolution": 1}, "strategy": "random"}, "only strategy=elastic"),
    ],
)
def test_a_wrong_drawn_choice_is_refused(tmp_path, keys, message):
    with pytest.raises(Nas3dError, match=message):
        nas3d.search("stereo", tmp_path / "run", **TINY | keys)
    assert not (tmp_path / "run").exists()


def test_a_wrong_pinned_choice_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(Nas3dError, match=r"pinned: 'features\.kernel' is 9.*3, 5"):
        nas3d.search("stereo", tmp_path / "run", **TINY | {"pinned": {"features.kernel": 9}})
    assert not list(tmp_path.iterdir())


def test_a_run_on_real_pairs_outlives_them_and_never_tests_on_them(tmp_path):
    seen = plain_folder(tmp_path / "pairs/seen", 4)
    nas3d.search("stereo", tmp_path / "run", **TINY | {"data": seen})
    assert len(Record.load(tmp_path / "run").seen["hashes"]) == 4
    seen = seen.rename(tmp_path / "pairs/moved")
    nas3d.extract(tmp_path / "model", run=tmp_path / "run", arch="smallest", size="96x128")
    with pytest.raises(Nas3dError, match="trained or chosen on all 4 pairs"):
        nas3d.evaluate(tmp_path / "model", seen)
    plain_folder(tmp_path / "pairs/new", 2, seed=50)
    figures = nas3d.evaluate(tmp_path / "model", tmp_path / "pairs")
    assert (figures["pairs"], figures["left_out_as_seen"]) == (2, 4)


@pytest.mark.parametrize("config", sorted(ROOT.glob("search_spaces/*.yaml")), ids=lambda p: p.stem)
def test_a_users_space_trains_extracts_and_runs_without_its_code(config, tmp_path):
    for file in (config, config.with_suffix(".py")):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    nas3d.search(tmp_path / config.name, tmp_path / "run", **TINY)
    options = {"run": tmp_path / "run", "params": "30k", "size": "64x128"}
    assert nas3d.extract(tmp_path / "model", **options)["params"] <= 30_000

    moved = (tmp_path / f"{config.stem}.py").rename(tmp_path / "moved.py")
    view = np.zeros((50, 70), np.uint8)
    assert nas3d.load(tmp_path / "model")(view, view).disparity.shape == (50, 70)
    assert not any(bytes(tmp_path) in data for data in contents(tmp_path / "model").values())
    with pytest.raises(Nas3dError, match="does not exist"):
        nas3d.extract(tmp_path / "second", **options)
    with pytest.raises(Nas3dError, match="belongs to another space"):
        nas3d.extract(tmp_path / "second", space="elastic_stereo", **options)
    name = Record.load(tmp_path / "run").space["name"]
    assert nas3d.extract(tmp_path / "second", space=f"{moved}:{name}", **options)["params"] > 0
