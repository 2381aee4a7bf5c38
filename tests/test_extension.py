"""A third task and a new backend, added from here with no edit to the core."""

import re
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from conftest import ROOT
from onnx.reference import ReferenceEvaluator
from typer.testing import CliRunner

import nas3d
from nas3d.backends import registry
from nas3d.backends.model import Model
from nas3d.backends.runner import Backend, Runner
from nas3d.cli.main import app
from nas3d.extraction import devices
from nas3d.extraction.exporter import Exporter
from nas3d.products import PRODUCTS
from nas3d.train.task import Task

SPACE = """
from torch import nn
from nas3d.space import Choice, Conv

def Line():
    width = Choice("width", (2, 4, 8))
    return nn.Sequential(Conv(1, width, 1, rank=1), Conv(width, 1, 1, rank=1))
"""


@dataclass(frozen=True)
class Options:
    factor: float = 2.0


class Scaling(Task):
    """Learns to multiply a signal by a factor."""

    name, objective, Options = "scaling", "mse", Options

    def prepare(self, run, minutes, device):
        pass

    def seen(self, salt):
        return {"salt": salt, "hashes": []}

    def training_batch(self, step, half=None):
        return {"x": torch.randn(4, 1, 8, generator=torch.Generator().manual_seed(step))}

    def calibration_batches(self):
        return [self.training_batch(0)]

    def validation_batches(self):
        return [self.training_batch(10**6)]

    def epoch_steps(self):
        return 1

    def run(self, network, batch):
        return (network(batch["x"]),)

    def loss(self, output, batch, teacher=None, distill=0, weights=()):
        return (output[0] - self.options.factor * batch["x"]).square().mean()

    def metrics(self, outputs):
        return {"mse": float(np.mean([self.loss(*each) for each in outputs]))}


class Outputs(torch.nn.Sequential):
    def forward(self, x):
        return (super().forward(x),)


class ScalingExporter(Exporter):
    outputs = ("y",)

    def shape(self, size=None, max_disparity=None):
        return {"size": [8]}

    def graph(self, network, shape):
        return Outputs(network)

    def check_inputs(self, shape):
        return {"x": torch.linspace(-1, 1, 8).view(1, 1, 8)}

    def examples(self, shape, data):
        return []

    def tolerances(self, expected, precision):
        return {"y": {"share": 1, "limit": 1e-4, "unit": ""}}


class ScalingModel(Model):
    def predict_files(self, sources, out, overwrite=False):
        signal = np.loadtxt(sources[0], np.float32).reshape(1, 1, 8)
        np.savetxt(out, self.runner({"x": signal})["y"].ravel())
        return {"out": str(out), "count": 1, "errors": [], "ran_on": self.target.record()}


class ReferenceRunner(Runner):
    def __init__(self, model, target):
        self.target, self._evaluator = target, ReferenceEvaluator(onnx.load_from_string(model))
        self.inputs = {"x": np.zeros((1, 1, 8), np.float32)}

    def __call__(self, feeds):
        return {"y": self._evaluator.run(None, {"x": feeds["x"]})[0]}


def test_a_new_task_is_searched_extracted_and_predicts_on_a_new_backend(tmp_path, monkeypatch):
    product = SimpleNamespace(
        TITLE="scaling",
        task=lambda: Scaling,
        exporter=lambda: ScalingExporter,
        model=lambda: ScalingModel,
        report=lambda *_: [],
    )
    backend = Backend(name="reference", require=lambda: None, versions=dict, open=ReferenceRunner)
    monkeypatch.setitem(PRODUCTS, "scaling", product)
    monkeypatch.setattr(registry, "BACKENDS", [backend, *registry.BACKENDS])
    monkeypatch.setattr(devices, "PROBES", 3)
    monkeypatch.chdir(tmp_path)
    Path("space.py").write_text(SPACE)
    Path("toy.yaml").write_text("task: scaling\nspace: space.py:Line\nsteps: 150\nfactor: 3")
    nas3d.search("toy.yaml", "run", learning_rate=0.1, distill=0, scored_subnets=3, threads=1)
    assert "scaling report" in Path("run/report.html").read_text()
    assert nas3d.extract("model", run="run", latency="9s")["latency"]["backend"] == "reference"
    np.savetxt("x.txt", np.arange(8))
    result = CliRunner().invoke(app, ["predict", "model", "x.txt", "--out", "y.txt"])
    assert "reference" in result.output
    assert np.loadtxt("y.txt") == pytest.approx(3 * np.arange(8), rel=0.05)


def test_no_import_by_name_hides_from_the_import_contracts():
    """The package's own table of verbs is the exception, and only the command line calls those."""
    verbs = "|".join(nas3d.__all__)
    for path in (ROOT / "nas3d").rglob("*.py"):
        code = re.sub(r"`[^`]*`", "", path.read_text())
        if path != ROOT / "nas3d/__init__.py":
            assert not re.search(r"[\"']nas3d\.\w+(?<!lock)(?<!configs)[.:\"']", code), path
        if path.parent.name != "cli":
            assert not re.search(rf"\bnas3d\.({verbs})\(|from nas3d import ({verbs})", code), path
