"""Each command's time and memory, on a usual input and on one ten times as large.

python benchmarks/commands.py FOLDER [PART ...]
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from common import command, run_parts, table

from nas3d.ct.scans.nifti import write_nifti
from nas3d.ct.scans.phantoms import phantom
from nas3d.stereo.data import check_batch
from nas3d.stereo.images import write_disparity

Lines = Iterator[str]
FIGURES = ("seconds", "verb_seconds", "peak_gb")
QUICK = "steps=20 threads=1 device=cpu report=no"


def stereo(here: Path, large: bool) -> Lines:
    """Four pairs of 300x500, or of 950x1580."""
    height, width = (950, 1580) if large else (300, 500)
    pair = {name: tensor.numpy() for name, tensor in check_batch((height, width), 192).items()}
    for name in ("left", "right", "disparity"):
        (here / name).mkdir()
    for number in range(4):
        for view in ("left", "right"):
            cv2.imwrite(f"{here}/{view}/{number}.png", pair[view][0] // (1 + number))
        write_disparity(here / f"disparity/{number}.pfm", pair["disparity"][0, 0])
    yield f"extract --macs {20 if large else 2}G --size {height}x{width} --out {here}/model"
    yield f"profile {here}/model"
    yield f"probes --size {height}x{width} --out {here}/probes"
    yield f"choices {'easnet' if large else 'stereo'} --out {here}/choices.json"
    views = f"{here}/left/0.png {here}/right/0.png"
    yield f"predict {here}/model {views} --focal 700 --baseline 12cm --out {here}/result"
    yield f"evaluate {here}/model --data {here}"
    yield f"report {here}/model --out {here}/page.html"
    yield f"search stereo data={here} {QUICK} --out {here}/supernet"
    yield f"adapt --data {here} --no-truth {QUICK} --out {here}/run"


def ct(here: Path, large: bool) -> Lines:
    """60 phantoms, or 600."""
    scans = [
        here / f"scans/{('healthy', 'lesion')[number % 2]}/{number}.nii"
        for number in range(600 if large else 60)
    ]
    for number, path in enumerate(scans):
        path.parent.mkdir(parents=True, exist_ok=True)
        scan = phantom(np.random.default_rng(number), lesion=bool(number % 2))[0]
        write_nifti(path, scan.voxels, scan)
    yield f"cohort {here}/scans --out {here}/cohort"
    yield f"search ct data={here}/cohort k_fold=no volume=24x32x32 {QUICK} --out {here}/run"
    yield f"predict {here}/run/bundle {' '.join(map(str, scans))} --out {here}/predictions.csv"
    yield f"evaluate {here}/run/bundle --data {here}/scans"
    yield f"cam {here}/run/bundle {scans[1]} --out {here}/maps"
    yield f"report {here}/run --out {here}/page.html"


def both_sizes(lines: Callable[[Path, bool], Lines], folder: Path) -> None:
    rows: dict[str, list[float]] = {}
    for large in (False, True):
        with tempfile.TemporaryDirectory(dir=folder) as here:
            for words in map(str.split, lines(Path(here), large)):
                result = command(*words)
                rows.setdefault(words[0], []).extend(result[key] for key in FIGURES)
    table([str(lines.__doc__), *FIGURES, *(f"ten times: {key}" for key in FIGURES)], rows, 1)


def start(_: Path) -> None:
    rows = {}
    for word in ("--version", "--help", "doctor"):
        seconds = []
        for _round in range(5):
            begun = time.monotonic()
            subprocess.run([sys.executable, "-m", "nas3d", word], capture_output=True, check=True)
            seconds.append(time.monotonic() - begun)
        rows[word] = [np.median(seconds)]
    table(["nas3d", "Seconds"], rows)


if __name__ == "__main__":
    parts = {lines.__name__: partial(both_sizes, lines) for lines in (stereo, ct)}
    run_parts(__doc__, {"start": start, **parts})
