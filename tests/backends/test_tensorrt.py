"""Engines: real builds without a GPU, our logic on a fake one, and real runs where there is one."""

import gc
import shutil

import fake_gpu
import numpy as np
import onnx
import pytest
import torch
from conftest import ROOT, SMALL_VARIANTS, assert_one_error, command, contents, shifted_pair

import nas3d
from nas3d import Nas3dError
from nas3d.backends import hardware, tensorrt_builder
from nas3d.backends.registry import BACKENDS, backend_named, local_target, unavailable_reason
from nas3d.backends.runner import PRECISIONS, Target
from nas3d.extraction.exporter import exporter_of
from nas3d.extraction.onnx_graph import export_onnx
from nas3d.search_spaces import SHIPPED, load_space
from nas3d.stereo.task import StereoTask

SMALL = {"size": "96x160", "max_disparity": 32}


@pytest.fixture
def model(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("NAS3D_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(bundle, tmp_path / "model")


@pytest.fixture
def rtx():
    return pytest.importorskip("tensorrt_rtx")


def assert_builds(graph, precision):
    assert [(o.domain, o.version) for o in onnx.load_from_string(graph).opset_import] == [("", 17)]
    assert len(tensorrt_builder.build_plan(graph, Target("tensorrt", "any", precision, 1))) > 1000


@pytest.mark.parametrize("name", SHIPPED)
def test_tensorrt_builds_subnets_of_every_shipped_space(rtx, name):
    try:
        space, task = load_space(name, SMALL_VARIANTS.get(name, {})), StereoTask(None, 0)
        shape, outputs = exporter_of(task).shape("128x192", 48), exporter_of(task).outputs
        inputs = exporter_of(task).check_inputs(shape)
    except Nas3dError:
        space, task = load_space(name, {"classes": 2, "size": (16, 32, 32)}), None
        inputs, outputs = {"volume": torch.rand(1, 1, 16, 32, 32)}, ("logits", "cam")

    def graph(network):
        return exporter_of(task).graph(network, shape) if task else network

    batch = [torch.cat([x, x.flip(-1)]) for x in inputs.values()]
    arch = space.sample(np.random.default_rng(0))  # which has most kinds of block
    network = space.extract(arch, [batch], lambda net, b: graph(net).train()(*b))
    assert_builds(export_onnx(graph(network), inputs, outputs), "fp32")


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("task", ["stereo", "ct"])
def test_tensorrt_builds_the_default_models_in_lower_precision(rtx, lowered, task, precision):
    assert_builds((lowered(task, precision) / "model.onnx").read_bytes(), precision)


def test_tensorrt_names_what_it_cannot_read(rtx):
    with pytest.raises(Nas3dError, match="cannot read the graph"):
        tensorrt_builder.build_plan(b"not a graph", Target("tensorrt", "any", "fp32", 1))


@pytest.mark.parametrize("version", ["8.5.2.2", "8.6.2", "10.3.0", "11.4.1"])
def test_tensors_are_bound_by_name_on_every_version(model, monkeypatch, version):
    trt = fake_gpu.install(monkeypatch, version)
    result = nas3d.build(model)
    assert (result["latency"]["backend"], result["latency"]["device"]) == ("tensorrt", "Fake GPU")
    loaded, views = nas3d.load(model), shifted_pair(96, 160, 8)
    assert loaded.target.backend == "tensorrt"
    launches, first = trt.cuda.graph_launches, loaded(*views)
    loaded(*shifted_pair(96, 160, 20))
    np.testing.assert_allclose(first.disparity, nas3d.load(model, "cpu")(*views).disparity, 0, 1e-2)
    assert trt.cuda.graph_launches == launches + 2
    assert len(trt.builds) == 1
    del loaded
    gc.collect()
    assert not trt.cuda.device
    assert not trt.cuda.host


def test_an_older_tensorrt_is_told_the_supported_versions(model, monkeypatch):
    fake_gpu.install(monkeypatch, "8.2.1.8")
    with pytest.raises(Nas3dError, match=r"8\.2\.1\.8 is too old.*8\.5 to 11"):
        nas3d.build(model)


def test_tensorrt_8_is_allowed_fp16_except_where_the_graph_keeps_float32(
    lowered, tmp_path, monkeypatch
):
    trt = fake_gpu.install(monkeypatch, "8.6.2")
    nas3d.build(shutil.copytree(lowered("stereo", "fp16"), tmp_path / "model"))
    (made,) = trt.builds
    assert "FP16" in made.flags
    kept = [layer.name for layer in made.network.layers if layer.precision]
    assert any("Softmax" in name for name in kept)
    assert not any(name.endswith("/Conv") for name in kept)


@pytest.mark.parametrize(("fault", "message"), [(np.nan, "FP32 engine.*NaN"), (5, "by 5 px")])
def test_a_wrong_engine_is_refused_and_the_good_one_stays(model, monkeypatch, fault, message):
    trt = fake_gpu.install(monkeypatch)
    nas3d.build(model)
    before, trt.fault = contents(model), fault
    with pytest.raises(Nas3dError, match="--overwrite"):
        nas3d.build(model)
    with pytest.raises(Nas3dError, match=message):
        nas3d.build(model, overwrite=True)
    assert contents(model) == before
    assert [made.known for made in trt.builds] == [b"", b"timings"]


def test_an_engine_for_another_version_or_gpu_must_be_rebuilt(model, monkeypatch):
    fake_gpu.install(monkeypatch, "8.5.2")
    nas3d.load(model)
    fake_gpu.install(monkeypatch, "10.3.0")
    with pytest.raises(Nas3dError, match=r"TensorRT 8\.5\.2.*TensorRT 10\.3\.0.*rebuild it here"):
        nas3d.load(model)
    nas3d.build(model, overwrite=True)
    fake_gpu.install(monkeypatch, "10.3.0", "Another GPU")
    with pytest.raises(Nas3dError, match=r"on Fake GPU.*on Another GPU.*rebuild"):
        nas3d.load(model)


def test_the_engine_of_a_replaced_graph_never_runs(model, monkeypatch):
    trt = fake_gpu.install(monkeypatch)
    nas3d.build(model)
    nas3d.extract(model, arch="smallest", backend="cpu", overwrite=True, **SMALL)
    nas3d.load(model)
    assert trt.builds[-1].network.model == (model / "model.onnx").read_bytes()


def test_an_engine_that_cannot_be_a_cuda_graph_still_runs(model, monkeypatch, caplog):
    fake_gpu.install(monkeypatch).cuda.can_capture = False
    assert np.median(nas3d.load(model)(*shifted_pair(96, 160, 8)).disparity).round() == 8
    assert "cannot be a CUDA graph" in caplog.text


def test_a_triton_repository_holds_the_graph_or_the_engine(model, tmp_path, monkeypatch):
    script, repository = (str(ROOT / "deploy/triton_repository.py"),), tmp_path / "repository"
    assert command(model, repository, script=script).returncode == 0
    config = (repository / "stereo/config.pbtxt").read_text()
    assert 'input { name: "right" data_type: TYPE_UINT8 dims: [1, 96, 160, 3] }' in config
    assert 'output { name: "disparity" data_type: TYPE_FP32 dims: [1, 1, 96, 160] }' in config
    assert (repository / "stereo/1/model.onnx").read_bytes() == (model / "model.onnx").read_bytes()
    assert_one_error(command(model, repository, script=script), "already holds")
    assert_one_error(command(model, repository, "--name", 'a"b', script=script), "letters")
    fast = (model, repository, "--name", "fast", "--engine")
    assert_one_error(command(*fast, script=script), "nas3d build")
    fake_gpu.install(monkeypatch)
    nas3d.build(model)
    assert command(*fast, script=script).returncode == 0
    assert (repository / "fast/1/model.plan").read_bytes() == (model / "model.engine").read_bytes()


@pytest.mark.skipif(hardware.gpu() is not None, reason="this machine has a GPU")
def test_without_a_gpu_the_cpu_is_the_default_and_never_a_substitute(bundle):
    assert local_target().backend == "onnxruntime-cpu"
    assert_one_error(command("build", bundle), "needs an NVIDIA GPU")
    with pytest.raises(Nas3dError, match="torch-cuda needs an NVIDIA GPU"):
        nas3d.load(bundle, "torch")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [backend.name for backend in BACKENDS if backend.on_gpu])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_real_gpu_gives_the_check_outputs(lowered, tmp_path, backend, precision):
    if reason := unavailable_reason(backend_named(backend)):
        pytest.skip(str(reason))
    model = shutil.copytree(lowered("stereo", precision), tmp_path / "model")
    assert nas3d.profile(model, backend=backend)["latency"]["device"] == hardware.gpu()
    loaded = nas3d.load(model, backend)
    found = [loaded(*shifted_pair(96, 160, shift)).disparity for shift in (8, 20)]
    assert np.median(found, axis=(1, 2)) == pytest.approx((8, 20), abs=0.5)
