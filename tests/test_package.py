import shutil
import subprocess
import sys
import zipfile

from conftest import ROOT, WITHOUT_TORCH, assert_one_error, command, plain_folder

from nas3d.artifacts.run import Record
from nas3d.products import SHIPPED_RUN
from nas3d.train.config import as_stored, load_config, parse_config


def test_the_wheel_holds_every_module_config_and_the_supernet(tmp_path):
    source = tmp_path / "source"
    for name in ("nas3d", "configs"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {
        str(path.relative_to(source)).replace("configs/", "nas3d/configs/")
        for path in source.rglob("*")
        if path.is_file()
    }
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == expected


def test_the_shipped_supernet_is_small_and_comes_from_its_config():
    assert sum(file.stat().st_size for file in SHIPPED_RUN.iterdir()) <= 10**7
    stored = as_stored(*parse_config(Record.load(SHIPPED_RUN).config, "run"))
    assert stored == as_stored(*load_config("stereo_shipped", {}))


def test_telemetry_is_off_before_onnx_runtime_is_imported(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    code = "import os, sys, nas3d; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"  # noqa: E501
    assert command(script=("-c", code)).stdout.split() == ["1", "False"]


def test_stereo_needs_nothing_of_ct_and_a_ct_command_gives_its_install_line(tmp_path):
    script = (
        "-c",
        WITHOUT_TORCH[1].replace(
            "errors.TRAIN_EXTRA", "errors.TRAIN_EXTRA | nas3d.errors.CT_EXTRA"
        ),
    )
    stored, pairs = ROOT / "tests/stored/1", plain_folder(tmp_path / "pairs", 1, (32, 64))
    assert command("evaluate", stored / "bundle", "--data", pairs, script=script).returncode == 0
    for words in (("predict", stored / "run/bundle", "scan.nii"), ("cohort", "scans")):
        result = command(*words, "--out", tmp_path / "out", script=script)
        assert_one_error(result, "pip install '.[ct]'")
