import csv
import functools
import gc
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import portalocker
import pytest
import SimpleITK as sitk
import torch
from hypothesis import settings
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

import nas3d
from nas3d.artifacts.run import CHECKPOINT, WEIGHTS, read_scores
from nas3d.artifacts.tensors import load_tensors
from nas3d.cli.main import app
from nas3d.extraction import selection
from nas3d.search_spaces import slice_ct
from nas3d.stereo import exporter
from nas3d.stereo.images import write_disparity
from nas3d.stereo.task import StereoTask
from nas3d.train.finished import TrainedRun
from nas3d.train.trainer import Trainer

ROOT = Path(__file__).parent.parent
CUBE_PX = slice_ct._CUBE_PX
TINY = {
    "steps": 4,
    "batch_size": 1,
    "crop": "96x96",
    "max_disparity": 32,
    "validation_scenes": 1,
    "validation_size": "64x96",
    "calibration_batches": 1,
    "scored_subnets": 4,
    "threads": 1,
    "device": "cpu",
    "report": "no",
}
WITHOUT_TORCH = (
    "-c",
    "import sys, nas3d.errors, nas3d.__main__ as cli\n"
    "from importlib.machinery import PathFinder as Finder\n"
    "find, absent = Finder.find_spec, nas3d.errors.TRAIN_EXTRA\n"
    "Finder.find_spec = lambda name, *rest: None if name in absent else find(name, *rest)\n"
    "cli.main()",
)
TINY_CT = {
    "steps": 20,
    "volume": "8x12x12",
    "batch_size": 4,
    "calibration_batches": 2,
    "candidates": 2,
    "k_fold": "no",
    "threads": 1,
    "device": "cpu",
    "report": "no",
    "space": "compact_ct",
}
SMALL_VARIANTS = {"easnet": {"widths": "light", "reach": 96}, "fadnetpp": {"variant": "t"}}
TINY_FAMILIES = TINY_CT | {"space": "ct_families", "candidates": 1}
os.environ["HF_HUB_OFFLINE"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each collection walks all that torch and the others have loaded


def words(**overrides):
    return [f"{key}={value}" for key, value in (TINY | overrides).items()]


def command(*arguments, script=("-m", "nas3d"), cwd=None):
    return subprocess.run(
        [sys.executable, *script, *map(str, arguments)],
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
        cwd=cwd,
        timeout=900,
    )


def invoke(*arguments):
    """As `command`, but in this process, which has torch loaded already."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def assert_one_error(result, *parts):
    assert result.returncode == 1, result.stderr
    assert result.stdout == ""
    (line,) = result.stderr.strip().splitlines()
    assert line.startswith("error: ")
    for part in parts:
        assert str(part) in line


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_run(run, reference):
    for name in (WEIGHTS, CHECKPOINT):
        found, expected = load_tensors(run / name), load_tensors(reference / name)
        torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert read_scores(run) == read_scores(reference)


def shifted_pair(height, width, disparity, seed=0):
    """A textured wall at one disparity."""
    noise = np.random.default_rng(seed).integers(0, 256, (height, width + disparity, 3), np.uint8)
    wall = cv2.normalize(cv2.GaussianBlur(noise, (0, 0), 1.5), None, 0, 255, cv2.NORM_MINMAX)
    return wall[:, :width].copy(), wall[:, disparity:].copy()


def plain_folder(root, count, size=(96, 128), truth=8.0, seed=0):
    for name in ("left", "right", "disparity"):
        (root / name).mkdir(parents=True)
    for index in range(count):
        views = shifted_pair(*size, 8, seed + index)
        for name, view in zip(("left", "right"), views, strict=True):
            cv2.imwrite(str(root / name / f"{index}.png"), view)
        write_disparity(root / "disparity" / f"{index}.pfm", np.full(size, truth, np.float32))
    return root


def interrupt_after(monkeypatch, steps):
    """Ctrl-C arrives during that step, counted over all phases."""
    step, count = Trainer.step, itertools.count(1)

    def interrupted(self, *arguments):
        if next(count) == steps:
            os.kill(os.getpid(), signal.SIGINT)
        return step(self, *arguments)

    monkeypatch.setattr(Trainer, "step", interrupted)


def curve(run, name):
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars(name)
    return {event.step: event.value for event in events}


def write_volume(path, seed, bright=False, shape=(8, 12, 12), spacing=(2.0, 1.0, 1.0)):
    """Noise in HU, with a bright cube if asked."""
    voxels = np.random.default_rng(seed).normal(-500, 100, shape).round().astype(np.float32)
    voxels[2:6, 3:8, 3:8] += 900 * bright
    path.parent.mkdir(parents=True, exist_ok=True)
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing(spacing[::-1])
    sitk.WriteImage(image, path)
    return path


def labelled_scans(root, patients=12, scans=1, seed=0):
    """Volumes in `root`, and the rows of their sheet."""
    rows = []
    for patient, scan in itertools.product(range(patients), range(scans)):
        name = f"P{patient:03}-{scan}.nii.gz"
        write_volume(root / name, [seed, patient, scan], patient % 2)
        rows.append([f"{patient:03}", name, ("healthy", "covid")[patient % 2]])
    return rows


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def write_csv(path, rows, header=("patient", "path", "label")):
    path.write_text("\n".join(",".join(row) for row in [header, *rows]))
    return path


def clinic(folder, patients=30, seed=0):
    """Scans in `folder`/scans, and a sheet without paths that has two findings and identifiers."""
    rows = []
    for n in range(patients):
        path = write_volume(folder / f"scans/{7700000 + n}.nii.gz", [seed, n], n % 2)
        if n % 5 == 0:
            image = sitk.ReadImage(path)
            image[8:12, :, :] = -950
            sitk.WriteImage(image, path)
        dark = "" if n in (7, 8) else ("no", "yes")[n % 5 == 0]
        facts = [f"{20 + 7 * n % 60}", ("Northside", "Southside")[n % 2]]
        private = [f"Surname{n}", f"1961-02-{n % 28 + 1:02}"]
        rows.append([f"{7700000 + n}", *private, *facts, "1" * (n % 2), dark])
    header = ("MRN", "Name", "Born", "Age", "Site", "Bright", "Dark")
    return write_csv(folder / "clinic.csv", rows, header)


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """The folder `name`, which the first of xdist's workers to ask fills with `make(folder)`."""
    home = tmp_path_factory.getbasetemp()
    home = home.parent if "PYTEST_XDIST_WORKER" in os.environ else home

    def folder(name, make):
        with portalocker.Lock(home / f"{name}.lock", timeout=900):
            if not (home / name).exists():
                make(home / name)
        return home / name

    return folder


@pytest.fixture(scope="session")
def findings_run(once, encoder_weights):
    def make(folder):
        keys = {"data": folder / "scans", "labels": clinic(folder), "specificity": 0.95}
        keys |= {"space_options": {"weights": encoder_weights}, "pinned": {"family": "slices"}}
        keys |= {"label_column": ["Bright", "Dark"], "k_fold": True}
        nas3d.search("ct", folder / "run", **TINY_FAMILIES | keys)

    return once("clinic", make) / "run"


@pytest.fixture(scope="session")
def phantom_run(once):
    keys = {"steps": 500, "phantoms": 100, "k_fold": False, "threads": 1, "report": False}
    keys |= {
        "pinned": {"family": "local", "local.voxel": "medium", "window": "lung"},
        "candidates": 1,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slice_ct, "_CUBE_PX", CUBE_PX)  # or phantoms would count as whole slices
        return once("phantoms", lambda run: nas3d.search("ct", run, **keys))


@pytest.fixture(scope="session")
def encoder_weights(tmp_path_factory):
    """Random ones, in the form of the slice encoder's pretrained file."""
    import timm

    path = tmp_path_factory.mktemp("weights") / "model.safetensors"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        save_file(timm.create_model(slice_ct.ENCODER, zero_init_last=False).state_dict(), path)
    return str(path)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["NAS3D_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def small_sizes():
    """Short searches and timings, small pictures, and a few scenes for the shipped supernet."""
    make = StereoTask._make_samples
    small = {"crop": (160, 320), "batch_size": 3, "validation_size": (96, 192)}
    few = functools.cache(lambda task: make(task.with_options(small), 12))

    def samples(task, stride):
        shipped = task.folder is None and not task.data and task.options.validation_scenes > 6
        return dict(few(task)) if shipped else make(task, stride)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StereoTask, "_make_samples", samples)
        patch.setattr(selection, "FIRST_TRIALS", 150)
        patch.setattr("nas3d.backends.timing._MOST_RUNS", 5)
        patch.setattr("nas3d.extraction.frontier._COUNTED_SUBNETS", 8)
        patch.setattr("nas3d.ct.cohort.shortcuts._TREES", 8)
        patch.setattr(slice_ct, "_CUBE_PX", 64)
        patch.setattr(exporter, "USUAL_SIZE", (96, 192))
        yield


@pytest.fixture(scope="session")
def real_data():
    if "NAS3D_DATA" not in os.environ:
        pytest.skip("NAS3D_DATA does not name a folder of real data")
    return Path(os.environ["NAS3D_DATA"])


@pytest.fixture(scope="session")
def shipped():
    return TrainedRun.open()


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "tiny"
    nas3d.search("stereo", run, **TINY)
    return run


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    """The shipped supernet's largest subnet, at a small size."""
    folder = tmp_path_factory.mktemp("bundles") / "model"
    nas3d.extract(folder, arch="largest", size="96x160", max_disparity=32)
    return folder


@pytest.fixture(scope="session")
def lowered(tmp_path_factory, request):
    """A function from a task and a precision to a bundle of its default model, as for a GPU."""

    @functools.cache
    def make(task, precision, backend="torch-cpu"):
        arch = request.getfixturevalue("shipped").space.largest() | {"resolution": 0.75}
        options = {"arch": arch, "size": "96x160", "max_disparity": 32}
        if task == "ct":
            options = {"run": ROOT / "tests/stored/2/run", "latency": "60s"}
        folder = tmp_path_factory.mktemp("bundles") / precision
        nas3d.extract(folder, precision=precision, backend=backend, **options)
        return folder

    return make
