import re
import shlex
import shutil
from pathlib import Path

import cv2
import numpy as np
import openpyxl
import pytest
import typer
from conftest import (
    ROOT,
    SMALL_VARIANTS,
    TINY,
    TINY_FAMILIES,
    invoke,
    labelled_scans,
    plain_folder,
    write_csv,
    write_volume,
)

from nas3d.artifacts.config import config_keys
from nas3d.cli.main import app
from nas3d.extraction import devices, selection
from nas3d.products import PRODUCTS
from nas3d.train.config import Config
from nas3d.train.schedule import Phase


def test_the_guides_example_runs():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/search-spaces.md").read_text(), re.S)
    names = {}
    exec(code, names)
    assert names["subnet"](names["volumes"]).shape == (2, 8, 8, 8, 8)


def test_every_config_key_is_documented():
    text = (ROOT / "docs/configs.md").read_text()
    for kind in (Config, Phase, *(product.task().Options for product in PRODUCTS.values())):
        assert not [field.name for field in config_keys(kind) if f"`{field.name}`" not in text]


PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("deploy/*.md")]


each_page = pytest.mark.parametrize("page", PAGES, ids=lambda p: f"{p.parent.name}/{p.name}")
# These need a GPU or a download, or stand for any command.
ONLY_PARSED = (
    "nas3d build",
    "nas3d ros",
    "walk.mcap",
    "encoder:",
    "teacher=",
    "CONFIG",
    "xavier.json",
    "pi.json",
)
TINY_PAPERS = {"steps": 5, "batch_size": 2, "crop": "72x96", "shards": 1, "scored_subnets": 2}
TINY_PAPERS |= {"validation_share": 0}


@each_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link


@pytest.fixture(scope="module")
def home(tmp_path_factory, bundle):
    """The files that the pages take a reader to have."""
    home = tmp_path_factory.mktemp("home")
    shutil.copytree(bundle, home / "model")
    shutil.copytree(ROOT / "search_spaces", home / "search_spaces")
    for name in ("my_pairs", "kitti2015", "middlebury/2006"):
        plain_folder(home / name, 4, (96, 160))
    for side in ("left", "right"):
        shutil.copy(home / "my_pairs" / side / "0.png", home / f"{side}.png")
    file = cv2.FileStorage(str(home / "calib.yaml"), cv2.FILE_STORAGE_WRITE)
    lens = np.array([[200.0, 0, 80], [0, 200, 48], [0, 0, 1]])
    fields = {"M1": lens, "M2": lens, "D1": np.zeros(5), "D2": np.zeros(5), "R": np.eye(3)}
    for name, value in (fields | {"T": np.array([-0.1, 0, 0])}).items():
        file.write(name, value)
    file.release()
    rows = labelled_scans(home / "scans", 20)
    write_csv(home / "labels.csv", rows)
    sheet = openpyxl.Workbook()
    for row in [("patient", "path", "label"), *rows]:
        sheet.active.append(row)
    sheet.save(home / "labels.xlsx")
    for seed, name in enumerate(("scan.nii.gz", "other.nii.gz", "new_patient/scan.nii.gz"), 100):
        write_volume(home / name, seed)
    for seed in range(4):
        write_volume(
            home / f"other_hospital/{('healthy', 'covid')[seed % 2]}/{seed}.nii", seed + 200
        )
    return home


def shrunk(name, words):
    """A command at a tiny size, and with a latency that any machine meets."""
    words = [word for word in words if not word.startswith("minutes=")]
    if name in ("search", "adapt"):
        keys = TINY
        if variant := SMALL_VARIANTS.get(words[0]):
            keys = TINY | TINY_PAPERS | {"space_options": variant}
        return words + [
            f"{k}={v}" for k, v in (TINY_FAMILIES if words[0] == "ct" else keys).items()
        ]
    if name in ("extract", "probes") and "runs/ct" not in words:
        words += ["--size=64x96", "--max-disparity=32"]
    if name == "extract" and not {"--precision", "--profile"} & set(words):
        words += ["--backend=cpu", "--precision=fp32"]  # their choice has its own tests
    return words + (["--latency=60s", "--macs=40M"] if "--latency" in words else [])


@each_page
def test_the_commands_run(page, home, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(home, tmp_path / "home"))
    monkeypatch.setattr(devices, "PROBES", 2)
    monkeypatch.setattr(selection, "FIRST_TRIALS", 30)
    monkeypatch.setattr(selection, "_ATTEMPTS", 1)
    commands = typer.main.get_command(app).commands
    text = re.sub(r"(?m)^\| \w+ \| `(nas3d [^`]*)`.*", r"```sh\n\1\n```", page.read_text())
    script = "".join(re.findall(r"```sh\n(.*?)```", text, re.S))
    for line in re.findall(r"(?m)^nas3d .*", script):
        _, name, *words = shlex.split(line, comments=True)
        out = commands[name].make_context(name, list(words)).params.get("out")
        if not any(part in line for part in ONLY_PARSED):
            shutil.rmtree(out or "nothing", ignore_errors=True)
            result = invoke(name, *shrunk(name, words))
            assert result.exit_code == 0, (line, result.output)
            assert out is None or Path(out).exists(), line
