"""Libraries that are there but do not work. The broken ones are stand-ins."""

import json
import shutil
import sys

import fake_gpu
import pytest
from conftest import ROOT, command

import nas3d
from nas3d import Nas3dError
from nas3d.backends import hardware
from nas3d.backends.doctor import state_of
from nas3d.backends.registry import backend_named, local_target

pytestmark = pytest.mark.skipif(hardware.gpu() is not None, reason="this machine has a GPU")


@pytest.fixture
def gpu(monkeypatch):
    """A GPU, and no library for it."""
    monkeypatch.setattr(hardware, "gpu", lambda: "Fake GPU")
    monkeypatch.setattr("torch.version.cuda", None)
    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, None)


def test_each_machine_gets_its_own_install_command(gpu, monkeypatch, caplog):
    assert state_of(backend_named("trt"))["command"] == "pip install '.[tensorrt]'"
    assert local_target().backend == "onnxruntime-cpu"
    assert "no backend for the GPU is installed" in caplog.text
    monkeypatch.setattr(hardware, "jetson_linux", lambda: 36)
    assert "jetson_install.sh" in state_of(backend_named("trt"))["command"]


def test_a_tensorrt_that_does_not_import_gives_its_cause_and_not_the_cpu(
    gpu, tmp_path, monkeypatch
):
    (tmp_path / "tensorrt.py").write_text("raise ImportError('libnvdla_compiler.so: cannot open')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorrt")
    with pytest.raises(Nas3dError, match=r"libnvdla_compiler\.so.*--backend cpu"):
        local_target()
    assert local_target("cpu").backend == "onnxruntime-cpu"


def test_cuda_13_wheels_on_an_older_driver_are_not_ready(gpu, monkeypatch):
    fake_gpu.install(monkeypatch).cuda.status = 35
    state = state_of(backend_named("trt"))
    assert not state["ready"] and "pip install tensorrt-cu12" in state["command"]
    with pytest.raises(Nas3dError, match="driver is too old"):
        local_target()


def test_a_driver_that_fails_is_not_taken_for_no_gpu(monkeypatch):
    monkeypatch.setattr(hardware, "_ask_driver", lambda: (803, ""))
    with pytest.raises(Nas3dError, match="CUDA error 803"):
        local_target()


def test_doctor_survives_an_onnx_runtime_that_aborts(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text("import os; os.abort()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = json.loads(command("doctor", "--json").stdout)
    assert "crashes" in result["backends"]["onnxruntime-cpu"]["reason"]
    assert result["default_backend"] is None


def test_tensorrt_runs_without_onnx_runtime(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    code = (
        "import sys, pytest, fake_gpu, numpy, nas3d\n"
        "sys.modules['onnxruntime'] = None\n"  # the stand-in has its own reference
        "fake_gpu.install(pytest.MonkeyPatch())\n"
        "nas3d.build(sys.argv[1])\n"
        "print(nas3d.load(sys.argv[1])(*numpy.zeros((2, 32, 64))).disparity.shape)"
    )
    model = shutil.copytree(ROOT / "tests/stored/1/bundle", tmp_path / "model")
    assert command(model, script=("-c", code)).stdout.strip() == "(32, 64)"


def test_an_engine_that_the_user_built_is_not_replaced_unasked(tmp_path, monkeypatch):
    model = shutil.copytree(ROOT / "tests/stored/1/bundle", tmp_path / "model")
    (model / "model.engine").write_text("mine")
    fake_gpu.install(monkeypatch)
    for verb in (nas3d.load, nas3d.build):
        with pytest.raises(Nas3dError, match="--overwrite"):
            verb(model)
    assert (model / "model.engine").read_text() == "mine"
