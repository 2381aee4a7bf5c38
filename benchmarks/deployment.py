"""The deployment figures of docs/benchmarks.md. Run `latency` and `stream` on an idle machine.

    NAS3D_DATA=DATA python benchmarks/deployment.py FOLDER [PART ...]

`ct` needs the run `adrenal` of benchmarks/ct.py in FOLDER.
"""

import os
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from common import SCORED_SIZE, data, errors, extracted, matcher, run_parts, table
from scipy.stats import spearmanr

import nas3d
from nas3d.backends.registry import local_target, open_runner
from nas3d.backends.runner import PRECISIONS
from nas3d.backends.timing import measure, time_in_turn
from nas3d.extraction.devices import ThisMachine
from nas3d.extraction.subnets import Subnets
from nas3d.stereo.datasets.bundled import motorcycle
from nas3d.train.finished import TrainedRun

_FRAMES = 60
BACKENDS = {"fp32": "cpu", "fp16": "torch-cpu", "int8": "torch-cpu"}  # the last two emulate


def stereo(folder: Path) -> None:
    arch, rows = extracted(folder / "100ms", latency="100ms") / "arch.json", {}
    for precision in PRECISIONS:
        out = folder / f"100ms-{precision}"
        extracted(out, arch=arch, size=SCORED_SIZE, precision=precision)
        rows[precision] = errors(matcher(out, BACKENDS[precision]))
    table(["Bad-2 %", "Middlebury", "MiddEval3", "KITTI", "ETH3D"], rows)


def ct(folder: Path) -> None:
    rows, scans = {}, data() / "ct/adrenalmnist3d_64.npz"
    for precision in PRECISIONS:
        options: dict[str, Any] = {
            "run": folder / "adrenal",
            "latency": "60s",
            "precision": precision,
        }
        out = extracted(folder / f"adrenal-{precision}", **options)
        rows[precision] = [nas3d.load(out, BACKENDS[precision]).evaluate(scans)["auc"]]
    table(["Adrenal", "Test AUC"], rows, 4)


def latency(folder: Path) -> None:
    os.environ["NAS3D_CACHE"] = tempfile.mkdtemp(dir=folder)  # an old profile would add drift
    run, rng = TrainedRun.open(), np.random.default_rng(10**6)
    machine = ThisMachine(Subnets(run.task, run.space), local_target("cpu"))
    subnets, model, times = machine.subnets, machine.latency, []
    for _ in range(50):
        arch = run.space.sample(rng)
        timing = measure(open_runner(subnets.probe(arch), machine.target), subnets.feeds, 0.5)
        times.append((model(subnets.cost(arch)), timing.median_ms))
    predicted, measured = np.transpose(times)
    misses = np.percentile(100 * np.abs(predicted / measured - 1), (50, 90, 100))
    header = ["50 unseen subnets", "Median error %", "90th percentile", "Worst", "Rank correlation"]
    table(header, {"Latency model": [*misses, spearmanr(predicted, measured)[0]]}, 3)


def stream(folder: Path) -> None:
    """Depth for each frame, from arrays and from a raw video whose lenses need rectifying."""
    views, rows = [cv2.resize(view, (768, 384)) for view in motorcycle()[:2]], {}
    lens, distortion = np.array([[700.0, 0, 384], [0, 700, 192], [0, 0, 1]]), [-0.02, 0, 0, 0, 0]
    raw = {"M1": lens, "M2": lens, "D1": distortion, "D2": distortion, "R": np.eye(3)}
    raw |= {"T": [-0.12, 0, 0], "image_width": 768, "image_height": 384}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        video = str(Path(scratch, "raw.avi"))
        writer = cv2.VideoWriter(video, cv2.VideoWriter.fourcc(*"MJPG"), 30, (2 * 768, 384))
        for number in range(_FRAMES):
            writer.write(np.hstack([np.roll(view, number, 1) for view in views]))
        writer.release()
        for budget in ("40ms", "100ms"):
            model = nas3d.load(
                extracted(folder / budget, latency=budget), focal=700, baseline="12cm"
            )
            calls = {
                "graph": partial(model.runner, model.runner.inputs),
                "depth": partial(lambda own: own(*views).depth, model),
            }
            row = [timing.median_ms for timing in time_in_turn(calls, 60).values()]
            frames = nas3d.load(folder / budget, calib=raw).stream([video])
            ends = [time.perf_counter() for _, found in frames if found.depth is not None]
            rows[budget] = [*row, 1e3 * np.median(np.diff(ends))]
    table(["ms a frame", "Graph", "model(left, right).depth", "model.stream"], rows, 1)


if __name__ == "__main__":
    run_parts(__doc__, {"stereo": stereo, "ct": ct, "latency": latency, "stream": stream})
