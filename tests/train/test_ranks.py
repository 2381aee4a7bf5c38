"""Several ranks, on the loopback interface."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from conftest import ROOT, TINY, TINY_CT, labelled_scans, words, write_csv

import nas3d
from nas3d.artifacts.run import CHECKPOINT
from nas3d.artifacts.tensors import load_tensors

DOOMED = """
import os, signal, nas3d.train.trainer as t, nas3d.__main__ as cli
t.CHECKPOINT_SECONDS, step = 0, t.Trainer.step
def doomed(self, *arguments):
    if self.done == 2 and self.ranks.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return step(self, *arguments)
t.Trainer.step = doomed
cli.main("search")
"""


def torchrun(*arguments, script=ROOT / "tools/search.py"):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return subprocess.run(
        [*launcher, *address, script, *map(str, arguments), "--json"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )


# Adam turns rounding into whole steps. At this rate, those leave the next gradients alone.
KEYS = {"precision": "fp32", "optimizer": "adam", "learning_rate": 1e-9}


def assert_same_gradients(run, reference):
    ours, theirs = (load_tensors(folder / CHECKPOINT) for folder in (run, reference))
    gradients = [name for name in theirs if name.endswith("exp_avg")]  # their running mean
    assert len(gradients) > 50
    for name in gradients:
        torch.testing.assert_close(ours[name], theirs[name], atol=1e-5, rtol=0)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "alone"
    return run, nas3d.search("stereo", run, **TINY | KEYS, shards=2)


def test_two_ranks_take_one_processs_steps_and_it_resumes_when_one_is_killed(alone, tmp_path):
    (script := tmp_path / "doomed.py").write_text(DOOMED)
    assert torchrun("stereo", *words(**KEYS), "--out", tmp_path / "run", script=script).returncode
    assert load_tensors(tmp_path / "run" / CHECKPOINT)["count/steps"][0] in (1, 2)
    result = nas3d.search("stereo", tmp_path / "run", **TINY | KEYS)
    assert result["largest"] == pytest.approx(alone[1]["largest"], rel=0.02)
    assert_same_gradients(tmp_path / "run", alone[0])


def test_a_gumbel_search_on_two_ranks_counts_each_case_once(tmp_path):
    sheet = write_csv(tmp_path / "labels.csv", labelled_scans(tmp_path / "scans", 25))
    keys = TINY_CT | {"steps": 10, "data": tmp_path / "scans", "labels": sheet}
    result = torchrun("ct", *(f"{k}={v}" for k, v in keys.items()), "--out", tmp_path / "two")
    assert result.returncode == 0, result.stderr
    two, one = json.loads(result.stdout), nas3d.search("ct", tmp_path / "one", **keys, shards=2)
    assert two["test"]["n"] == one["test"]["n"] == 5
    assert (two["arch"], two["test"]["accuracy"]) == (one["arch"], one["test"]["accuracy"])
    assert two["validation"] == pytest.approx(one["validation"], abs=1e-3)
