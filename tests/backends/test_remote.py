"""Extraction for a device that is elsewhere. Its times here are fakes or unchecked."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import fake_gpu
import pytest
from conftest import ROOT, WITHOUT_TORCH, assert_one_error, command, invoke, plain_folder

import nas3d
from nas3d import Nas3dError
from nas3d.artifacts.bundle import Bundle
from nas3d.artifacts.profile import Profile
from nas3d.backends import profiling, tensorrt_backend
from nas3d.cli.main import app
from nas3d.extraction import devices

TRTEXEC = """#!{python}
import json, os, sys
options = dict(word.partition("=")[::2] for word in sys.argv[1:])
if "--help" in options:
    sys.exit({help!r})
assert set(options) >= {{*{flags!r}.split(), "--timingCacheFile"}}, options
assert os.environ.get("FAIL", "?") not in options["--onnx"]
print("[I] Selected Device: Orin\\n[I] TensorRT version: {version}")
ms = 2 + os.path.getsize(options["--onnx"]) / 1e6
json.dump([{{"computeMs": 1, "latencyMs": ms}}] * 50, open(options["--exportTimes"], "w"))
"""


@pytest.fixture(scope="module")
def probes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("remote") / "probes"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "PROBES", 4)
        nas3d.probes(folder, size="64x128", max_disparity=32, precision="fp16")
    return folder


def executable(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


def shell(script, *arguments, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run(
        ["sh", script, *arguments], env=environment, capture_output=True, text=True
    )


def on_jetpack(probes, folder, version="8.5.2", help="--fp16", flags="--fp16", **variables):
    text = TRTEXEC.format(python=sys.executable, version=version, help=help, flags=flags)
    executable(folder / "trtexec", text)
    executable(
        folder / "nvpmodel", f"#!/bin/sh\necho NV Power Mode: {variables.pop('mode', '15W')}"
    )
    copy = shutil.copytree(probes, folder / "probes", dirs_exist_ok=True)
    return shell(copy / "trtexec.sh", PATH=f"{folder}:{os.environ['PATH']}", **variables)


def test_the_whole_path_with_a_device_that_has_no_torch(probes, tmp_path):
    def device(*arguments):
        result = command(*arguments, "--json", script=WITHOUT_TORCH)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    profile, model = tmp_path / "device.json", tmp_path / "model"
    assert device("profile", probes, "--out", profile, "--backend", "cpu")["probes"] == 4
    assert "onnxruntime" in Profile.load(profile).conditions["versions"]
    options = [f"--profile={profile}", "--latency=60s", "--macs=60M", f"--out={model}"]
    result = invoke("extract", *options)
    assert "Predicted latency at 64x128" in result.stdout, result.stderr
    stated = Bundle.open(model).manifest["latency"]
    assert (stated["measured"], stated["precision"], stated["runs"]) == (False, "fp16", 0)

    assert not device("profile", model, "--backend", "cpu")["latency"]["over_budget"]
    measured = Bundle.open(model).manifest["latency"]
    assert (measured["measured"], measured["predicted_ms"]) == (True, stated["median_ms"])
    pairs = plain_folder(tmp_path / "pairs", 1, (64, 128))
    ran = device("predict", model, pairs / "left", pairs / "right", "--out", tmp_path / "out")
    assert ran["ran_on"]["precision"] == "fp16"
    assert device("doctor")["training"]["command"] == "pip install '.[train]'"


@pytest.mark.parametrize(
    ("version", "help", "flags"),
    [
        ("8.5.2", "--fp16", "--fp16 --useCudaGraph"),
        ("10.3.0", "--fp16 --stronglyTyped", "--stronglyTyped --useCudaGraph"),
        ("11.1.0", "--stronglyTyped --includeDataTransfers", "--includeDataTransfers"),
    ],
)
def test_trtexec_times_are_imported(probes, tmp_path, version, help, flags):
    assert on_jetpack(probes, tmp_path, version, help, flags).returncode == 0
    result = nas3d.profile(tmp_path / "probes", tmp_path / "orin.json")
    assert (result["device"], result["power_mode"]) == ("Orin", "15W")
    assert result["versions"] == {"tensorrt": version}
    assert 2 < result["fastest_ms"] < result["slowest_ms"]


def test_a_stopped_script_resumes_but_not_in_another_power_mode(probes, tmp_path):
    assert "02.log" in on_jetpack(probes, tmp_path, FAIL="02.onnx").stderr
    with pytest.raises(Nas3dError, match=r"02\.json is missing.*trtexec\.sh"):
        nas3d.profile(tmp_path / "probes", tmp_path / "orin.json")
    assert "power mode" in on_jetpack(probes, tmp_path, mode="MAXN").stderr
    assert on_jetpack(probes, tmp_path, FAIL="00.onnx").returncode == 0
    (tmp_path / "probes/times/01.json").write_text('[{"latencyMs": ')
    with pytest.raises(Nas3dError, match=r"01\.json is not what trtexec"):
        nas3d.profile(tmp_path / "probes", tmp_path / "orin.json")


@pytest.fixture
def orin(probes, tmp_path):
    on_jetpack(probes, tmp_path)
    nas3d.profile(tmp_path / "probes", tmp_path / "orin.json")
    return tmp_path / "orin.json"


def test_a_profile_serves_another_size(orin, tmp_path):
    small, large = (
        nas3d.extract(tmp_path / size, profile=orin, arch="smallest", size=size)["latency"]
        for size in ("64x128", "128x256")
    )
    assert large["size"] == [128, 256] and large["median_ms"] > small["median_ms"]


def test_a_profile_is_refused_for_anything_that_it_did_not_time(orin, tmp_path):
    for change, message in (
        ({"precision": "int8"}, "precision fp16, not int8"),
        ({"backend": "cpu"}, "fixes the backend"),
        ({"latency": "1ms"}, "cannot be met.*predicted 95th"),
    ):
        with pytest.raises(Nas3dError, match=message):
            nas3d.extract(tmp_path / "model", profile=orin, **{"latency": "9ms"} | change)
    orin.write_bytes(
        replace(Profile.load(orin), space={"name": "x", "fingerprint": "0"}).to_bytes()
    )
    with pytest.raises(Nas3dError, match="another space"):
        nas3d.extract(tmp_path / "model", profile=orin, latency="9ms")


def test_an_operator_too_new_for_the_devices_tensorrt_is_named(orin, tmp_path, monkeypatch):
    old = replace(Profile.load(orin), conditions={"versions": {"tensorrt": "8.2.1"}})
    orin.write_bytes(old.to_bytes())
    nas3d.extract(tmp_path / "model", profile=orin, arch="smallest")
    assert b"GridSample" not in (tmp_path / "model/model.onnx").read_bytes()
    monkeypatch.setitem(tensorrt_backend._FIRST_RELEASE, "ArgMax", (8, 5))
    with pytest.raises(Nas3dError, match=r"needs ArgMax.*8\.5.*has 8\.2\.1"):
        nas3d.extract(tmp_path / "other", profile=orin, arch="smallest")


def test_a_predicted_bundle_that_measures_over_budget_is_marked(orin, tmp_path, monkeypatch):
    stated = nas3d.extract(tmp_path / "model", profile=orin, latency="10ms")["latency"]
    assert stated["p95_ms"] <= 10
    fake_gpu.install(monkeypatch, "8.5.2", "Orin")
    monkeypatch.setattr(profiling, "measure", lambda *_: profiling.Timing(14, 14, 50))
    with pytest.raises(Nas3dError, match=r"over its 10 ms budget here, at 14\.0 ms"):
        app(["build", str(tmp_path / "model")])
    latency = Bundle.open(tmp_path / "model").manifest["latency"]
    assert latency["over_budget"]
    assert (latency["predicted_ms"], latency["median_ms"]) == (stated["median_ms"], 14)


@pytest.mark.parametrize(("linux", "said"), [(35, "trtexec"), (36, "12.6"), (38, ">=13")])
def test_the_jetson_install_follows_the_jetpack(tmp_path, linux, said):
    (tmp_path / "release").write_text(f"# R{linux} (release), REVISION: 4.0\n")
    (tmp_path / "venv/bin").mkdir(parents=True)
    for name in ("pip", "nas3d", "python"):
        executable(tmp_path / "venv/bin" / name, '#!/bin/sh\necho "$@"')
    script = ROOT / "deploy/jetson_install.sh"
    result = shell(script, tmp_path / "venv", TEGRA_RELEASE=tmp_path / "release", PYTHON="echo")
    assert result.returncode == (linux < 36)
    assert said in result.stdout + result.stderr
    assert ("--system-site-packages" in result.stdout) == (linux >= 36)


def test_profile_names_what_is_wrong_with_its_folder(probes, tmp_path):
    assert_one_error(command("profile", tmp_path), "neither a bundle")
    assert_one_error(command("profile", probes), "--out")
    copy = shutil.copytree(probes, tmp_path / "probes")
    (copy / "graphs/01.onnx").write_bytes(b"cut")
    assert_one_error(command("profile", copy, "--out", tmp_path / "p.json"), "01.onnx", "damaged")


def test_the_jetson_install_fails_if_tensorrt_does_not_run(tmp_path):
    (tmp_path / "release").write_text("# R36 (release), REVISION: 4.0\n")
    (tmp_path / "venv/bin").mkdir(parents=True)
    for name in ("pip", "nas3d"):
        executable(tmp_path / "venv/bin" / name, "#!/bin/sh")
    executable(tmp_path / "venv/bin/python", f'#!/bin/sh\nexec {sys.executable} "$@"')
    script = ROOT / "deploy/jetson_install.sh"
    result = shell(script, tmp_path / "venv", TEGRA_RELEASE=tmp_path / "release", PYTHON="echo")
    assert (result.returncode, "TensorRT does not run" in result.stderr) == (1, True)
