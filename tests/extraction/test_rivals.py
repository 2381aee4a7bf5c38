"""CPU INT8, OpenVINO, and the choice between them. Times here are fakes."""

import logging

import fake_gpu
import numpy as np
import onnx
import pytest
from conftest import command, shifted_pair

import nas3d
from nas3d import Nas3dError
from nas3d.backends.timing import Timing
from nas3d.extraction import devices, rivals, selection
from nas3d.extraction.subnets import Subnets

SMALL = {"size": "64x128", "max_disparity": 32}


@pytest.fixture(scope="module")
def integer(lowered):
    return lowered("stereo", "int8", "cpu")


@pytest.mark.parametrize("backend", ["cpu", "openvino"])
def test_cpu_int8_finds_the_disparity(integer, backend):
    found = nas3d.load(integer, backend)(*shifted_pair(96, 160, 8))
    assert np.median(abs(found.disparity - 8)) < 0.3


def test_cpu_int8_cannot_overflow_without_vnni(integer):
    kernels = [
        onnx.numpy_helper.to_array(item)
        for item in onnx.load(integer / "model.onnx").graph.initializer
        if item.data_type == onnx.TensorProto.INT8 and len(item.dims) == 4
    ]
    assert len(kernels) > 10 and 2 * 255 * max(int(abs(k).max()) for k in kernels) < 2**15


def test_cpu_int8_stays_on_the_cpu_beside_a_gpu(integer, monkeypatch):
    fake_gpu.install(monkeypatch)
    assert nas3d.load(integer).target.backend == "onnxruntime-cpu"
    with pytest.raises(Nas3dError, match="INT8 of CPUs"):
        nas3d.build(integer)


def test_openvino_gives_the_check_outputs_and_never_loads_its_telemetry(bundle):
    code = (
        "import sys, nas3d; print(nas3d.profile(sys.argv[1], backend='openvino')['latency']"
        "['backend'], sys.modules['openvino_telemetry'])"
    )
    assert command(bundle, script=("-c", code)).stdout.split() == ["openvino", "None"]


@pytest.fixture
def fake_times(monkeypatch):
    """1 ms for each million MACs, times the factor that the test gives the target."""
    factors = {}

    def factor(target):
        return factors.get((target.backend, target.precision), 1)

    def time(self, exported):
        ms = self.subnets.cost(exported.arch)["macs"] / 1e6 * factor(self.target)
        return Timing(ms, ms, 1)

    monkeypatch.setattr(
        devices.ThisMachine, "latency", staticmethod(lambda work: work["macs"] / 1e6)
    )
    monkeypatch.setattr(devices.ThisMachine, "time", time)
    monkeypatch.setattr(devices.Rival, "time", time)
    monkeypatch.setattr(rivals, "_time_ratio", lambda base, chosen, target, _: factor(target))
    monkeypatch.setattr(selection, "_ATTEMPTS", 1)
    return factors


def test_a_faster_target_wins_if_its_network_validates_better(fake_times, tmp_path, caplog):
    fake_times["openvino", "fp32"] = 0.1
    with caplog.at_level(logging.INFO, "nas3d"):
        manifest = nas3d.extract(tmp_path, latency="8ms", **SMALL)
    assert manifest["macs"] > 8e6 and "has a validation error of" in caplog.text
    assert nas3d.load(tmp_path).target.backend == manifest["latency"]["backend"] == "openvino"


def test_a_faster_precision_loses_if_its_graph_validates_worse(
    fake_times, tiny_run, tmp_path, monkeypatch
):
    fake_times["onnxruntime-cpu", "int8"] = 0.5
    errors = {"fp32": {"bad2": 5}, "int8": {"bad2": 6}}
    monkeypatch.setattr(Subnets, "validate_graph", lambda self, _: errors[self.precision])
    monkeypatch.setattr(rivals, "_checked", lambda _, candidate: candidate)
    manifest = nas3d.extract(tmp_path, run=tiny_run, latency="8ms", backend="cpu", **SMALL)
    assert manifest["latency"]["precision"] == "fp32"


def test_int8_meets_a_budget_that_float32_cannot(fake_times, tmp_path):
    fake_times["onnxruntime-cpu", "int8"] = 0.1
    options = {"latency": "2ms", "arch": "smallest", "backend": "cpu", **SMALL}
    with pytest.raises(Nas3dError, match="cannot be met"):
        nas3d.extract(tmp_path, precision="fp32", **options)
    manifest = nas3d.extract(tmp_path, **options)
    exact = nas3d.extract(tmp_path / "fp32", arch="smallest", backend="cpu", **SMALL)
    assert (manifest["latency"]["precision"], exact["latency"]["precision"]) == ("int8", "fp32")
    assert manifest["validation"]["bad2"] == pytest.approx(exact["validation"]["bad2"], rel=0.2)
