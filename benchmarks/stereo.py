"""The stereo figures of docs/benchmarks.md. Run it on an idle machine.

    NAS3D_DATA=FOLDER python benchmarks/stereo.py [PEER.onnx ...]

FOLDER holds middlebury/2003, middlebury/2005, middeval3 and kitti2015; without it, only times are
measured. A peer takes `left` and `right` as a bundle's graph does, at 384x768.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

import nas3d
from nas3d.datasets.bundled import motorcycle
from nas3d.datasets.stereo_layouts import find_pairs
from nas3d.datasets.stereo_pairs import PairFiles
from nas3d.runtime.backends import local_target, open_runner
from nas3d.runtime.sgbm import Sgbm
from nas3d.runtime.timing import time_in_turn
from nas3d.tasks.stereo_evaluation import score_pairs

SUBNETS = {
    "100 ms": "--latency=100ms",  # first, so it pays for profiling the device
    "smallest": "--arch=smallest",
    "30 ms": "--latency=30ms",
    "60 ms": "--latency=60ms",
    "180 ms": "--latency=180ms",
    "largest": "--arch=largest",
}
SETS = {
    "Middlebury": ("middlebury/2003", "middlebury/2005"),
    "MiddEval3": ("middeval3",),
    "KITTI": ("kitti2015",),
}


def extract(out: Path, *options: str) -> dict[str, Any]:
    """The command's result, with its wall time and peak memory."""
    start = time.monotonic()
    arguments = [sys.executable, "-m", "nas3d", "extract", "--json", f"--out={out}", *options]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as process:
        assert process.stdout
        result = json.load(process.stdout)
        peak_kb = os.wait4(process.pid, 0)[2].ru_maxrss
    return result | {"seconds": time.monotonic() - start, "peak_gb": peak_kb / 2**20}


def table(header: list[str], rows: dict[str, list[float]]) -> None:
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for name, values in rows.items():
        print(f"| {name} | " + " | ".join(f"{value:.2f}" for value in values) + " |", flush=True)


def report_times(bundles: dict[str, Path], peers: list[Path]) -> None:
    cv2.setNumThreads(1)
    left, right = (cv2.resize(view, (768, 384)) for view in motorcycle()[:2])
    feeds = {
        name: view.transpose(2, 0, 1)[None].astype(np.float32, order="C")
        for name, view in (("left", left), ("right", right))
    }
    graphs = {name: folder / "model.onnx" for name, folder in bundles.items()}
    calls: dict[str, Any] = {"SGBM": partial(Sgbm().matcher.compute, left, right)}
    for name, graph in (graphs | {peer.stem: peer for peer in peers}).items():
        calls[name] = partial(open_runner(graph.read_bytes(), local_target("cpu")), feeds)
    calls["60 ms, from Python"] = partial(nas3d.load(bundles["60 ms"]), left, right)
    times = time_in_turn(calls, rounds=40)
    sgbm_ms = times["SGBM"].median_ms
    table(
        ["384x768", "Median ms", "95th percentile ms", "Speed, SGBM = 1"],
        {name: [t.median_ms, t.p95_ms, sgbm_ms / t.median_ms] for name, t in times.items()},
    )


def report_errors(bundles: dict[str, Path], sets: dict[str, list[PairFiles]]) -> None:
    def bad2(match: Any) -> np.ndarray:
        return np.array([score_pairs(match, pairs)["bad2"] for pairs in sets.values()])

    errors = {"SGBM": bad2(Sgbm())}
    for name, bundle in bundles.items():
        extract(bundle / "large", f"--arch={bundle / 'arch.json'}", "--size=512x1280")
        model = nas3d.load(bundle / "large")
        errors[name] = bad2(lambda left, right, model=model: model(left, right).disparity)
    table(
        ["Bad-2 %", *sets, "Mean share of SGBM's"],
        {name: [*row, np.mean(row / errors["SGBM"])] for name, row in errors.items()},
    )


def main() -> None:
    print(local_target())
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NAS3D_CACHE"] = scratch
        bundles = {name: Path(scratch, name) for name in SUBNETS}
        results = {name: extract(bundles[name], option) for name, option in SUBNETS.items()}
        table(
            ["Extraction", "Seconds", "Peak GB", "GMAC", "Validation bad-2 %"],
            {
                name: [r["seconds"], r["peak_gb"], r["macs"] / 1e9, r["validation"]["bad2"]]
                for name, r in results.items()
            },
        )
        report_times(bundles, [Path(argument) for argument in sys.argv[1:]])
        if data := os.environ.get("NAS3D_DATA"):
            sets = {
                name: [pair for folder in folders for pair in find_pairs(Path(data, folder))]
                for name, folders in SETS.items()
            }
            report_errors(bundles, sets)


if __name__ == "__main__":
    main()
