"""The deployment figures of docs/benchmarks.md. Run `latency` and `stream` on an idle machine.

    NAS3D_DATA=DATA python benchmarks/deployment.py FOLDER [PART ...]

`ct` needs the runs searched-0 to searched-2 of benchmarks/ct.py in FOLDER.
"""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from common import SCORED_SIZE, command, data, errors, extracted, matcher, run_parts, table
from scipy.stats import spearmanr

import nas3d
from nas3d.backends.registry import local_target, open_runner
from nas3d.backends.runner import PRECISIONS
from nas3d.backends.timing import measure, time_in_turn
from nas3d.extraction.devices import ThisMachine
from nas3d.extraction.subnets import Subnets
from nas3d.stereo.datasets.bundled import motorcycle
from nas3d.train.finished import TrainedRun

BACKENDS = {"fp32": "cpu", "fp16": "torch-cpu", "int8": "torch-cpu"}  # the last two emulate


def stereo(folder: Path) -> None:
    arch, rows = extracted(folder / "100ms", latency="100ms") / "arch.json", {}
    for precision in PRECISIONS:
        out = folder / f"100ms-{precision}"
        extracted(out, arch=arch, size=SCORED_SIZE, precision=precision)
        rows[precision] = errors(matcher(out, BACKENDS[precision]))
    table(["Bad-2 %", "Middlebury", "MiddEval3", "KITTI", "ETH3D"], rows)


def ct(folder: Path) -> None:
    rows: dict[str, list[float]] = {precision: [] for precision in PRECISIONS}
    for run in sorted(folder.glob("searched-?")):
        for precision, row in rows.items():
            out = extracted(
                folder / f"{run.name}-{precision}", run=run, latency="1s", precision=precision
            )
            scans = data() / "ct/adrenalmnist3d_64.npz"
            row.append(nas3d.load(out, BACKENDS[precision]).evaluate(scans)["auc"])
    table(["Test AUC", "Seed 0", "Seed 1", "Seed 2"], rows, 4)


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
    views, rows = [cv2.resize(view, (768, 384)) for view in motorcycle()[:2]], {}
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        for count in (20, 200):
            for side, view in enumerate(views):
                (frames := scratch / f"{count}/{side}").mkdir(parents=True)
                for number in range(count):
                    cv2.imwrite(str(frames / f"{number}.png"), np.roll(view, number, 1))
        for budget in ("30ms", "100ms"):
            bundle = extracted(folder / budget, latency=budget)
            model = nas3d.load(bundle, "cpu")
            calls = {
                "graph": partial(model.runner, model.runner.inputs),
                "call": partial(model, *views),
            }
            row = [timing.median_ms for timing in time_in_turn(calls, 60).values()]
            start = time.perf_counter()
            frame_count = sum(1 for _ in model.stream(sorted((scratch / "200").iterdir())))
            row.append(1e3 * (time.perf_counter() - start) / frame_count)
            for extra in (["--write=disparity"], [], ["--focal=700", "--baseline=12cm"]):
                few, many = (
                    command("predict", bundle, *sorted((scratch / str(count)).iterdir()), *extra,
                            "--backend=cpu", "--overwrite", f"--out={scratch / 'out'}")
                    for count in (20, 200)
                )  # fmt: skip
                row.append(1e3 * (many["seconds"] - few["seconds"]) / 180)
            print(
                {
                    n: (round(r["seconds"], 1), round(r["peak_gb"], 3))
                    for n, r in ((20, few), (200, many))
                }
            )
            rows[budget] = row
    table(
        ["ms a frame", "Graph", "Call", "stream()", "predict: disparity", "predict", "with depth"],
        rows,
        1,
    )


if __name__ == "__main__":
    run_parts(__doc__, {"stereo": stereo, "ct": ct, "latency": latency, "stream": stream})
