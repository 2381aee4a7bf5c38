"""The stereo figures of docs/benchmarks.md. Run it on an idle machine.

    NAS3D_DATA=DATA python benchmarks/stereo.py FOLDER [PART ...]

DATA holds middlebury/2003 and 2005, middeval3, kitti2015 and eth3d. Any ONNX file in FOLDER/peers
is timed too: it must take `left` and `right` as a bundle's graph does, at 384x768. `frontier` also
draws docs/frontier.svg.
"""

import itertools
import os
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from common import BUDGETS, SCORED_SIZE, command, extracted, matcher, run_parts, stereo_sets, table
from matplotlib.figure import Figure

import nas3d
from nas3d.backends.registry import backend_named, local_target, open_runner, unavailable_reason
from nas3d.backends.timing import time_in_turn
from nas3d.stereo.datasets.bundled import motorcycle
from nas3d.stereo.evaluation import score_pairs
from nas3d.stereo.model import fill
from nas3d.stereo.sgbm import Sgbm

SUBNETS = sorted(BUDGETS, key=lambda budget: budget != "100ms")  # the first pays for profiling
SIZES = (  # height, width, maximum disparity and threads
    (240, 320, 192, 1), (720, 1280, 192, 1), (1080, 1920, 192, 1),
    (384, 768, 192, 2),
)  # fmt: skip
PLOT = Path(__file__).parent.parent / "docs/frontier.svg"


def extraction(folder: Path) -> None:
    os.environ["NAS3D_CACHE"], rows = str(folder / "cache"), {}
    for name in SUBNETS:
        result = command("extract", f"--latency={name}", "--overwrite", f"--out={folder / name}")
        rows[name] = [
            result["seconds"],
            result["peak_gb"],
            result["macs"] / 1e9,
            result["validation"]["bad2"],
        ]
    table(["Extraction", "Seconds", "Peak GB", "GMAC", "Validation bad-2 %"], rows)


def views_of(height: int, width: int) -> list[np.ndarray]:
    return [cv2.resize(view, (width, height)) for view in motorcycle()[:2]]


def frontier(folder: Path) -> None:
    cv2.setNumThreads(1)
    views = views_of(384, 768)
    graphs = {name: folder / name / "model.onnx" for name in SUBNETS}
    graphs |= {peer.stem: peer for peer in sorted(folder.glob("peers/*.onnx"))}
    calls: dict[str, Any] = {"SGBM": partial(Sgbm().matcher.compute, *views)}
    backends = [name for name in ("cpu", "openvino") if not unavailable_reason(backend_named(name))]
    for (name, graph), backend in itertools.product(graphs.items(), backends):
        runner = open_runner(graph.read_bytes(), local_target(backend))
        fill(runner.inputs, views)
        calls[f"{name}, {backend}"] = partial(runner, runner.inputs)
    each = time_in_turn(calls, rounds=12)
    times = {"SGBM": each["SGBM"]}  # each network on its faster runtime
    for name in graphs:
        times[name] = min((each[f"{name}, {b}"] for b in backends), key=lambda t: t.median_ms)
    table(
        ["384x768", "Median ms", "95th percentile"],
        {n: [t.median_ms, t.p95_ms] for n, t in each.items()},
        1,
    )

    matchers: dict[str, Any] = {"SGBM": Sgbm()}
    for name in sorted(SUBNETS, key=lambda name: times[name].median_ms):
        large = extracted(folder / f"{name}-large", like=folder / name, size=SCORED_SIZE)
        matchers[name] = matcher(large)
    bad, rows = {}, {}
    for name, match in matchers.items():
        scores = {title: score_pairs([match], pairs)[0] for title, pairs in stereo_sets().items()}
        bad[name] = np.array([score["bad2"] for score in scores.values()])
        rows[name] = [*bad[name], np.mean(bad[name] / bad["SGBM"]), scores["KITTI"]["d1"]]
    shares = {name: row[-2] for name, row in rows.items()}
    table(["Bad-2 %", *scores, "Share of SGBM's", "KITTI D1"], rows)

    axes = Figure((6, 3.4), layout="constrained").subplots()
    sgbm, *ours = [(times[name].median_ms, share) for name, share in shares.items()]
    axes.plot(*zip(*ours, strict=True), "o-", label="nas3d")
    axes.plot(*sgbm, "s", label="OpenCV SGBM")
    for peer in times.keys() - shares.keys():
        axes.axvline(times[peer].median_ms, color="0.5", linestyle=":", label=f"{peer} (time only)")
    axes.set(
        xscale="log", xlabel="ms at 384x768, one CPU thread", ylabel="bad pixels, SGBM = 1", ylim=0
    )
    axes.set_xticks(ticks := [10, 20, 50, 100, 200, 500, 1000], map(str, ticks))
    axes.legend()
    axes.figure.savefig(PLOT, metadata={"Date": None})  # type: ignore[union-attr]


def sizes(folder: Path) -> None:
    rows = {}
    for height, width, reach, threads in SIZES:
        cv2.setNumThreads(threads)
        size, views = f"{height}x{width}", views_of(height, width)
        options: dict[str, Any] = {"like": folder / "60ms", "size": size, "max_disparity": reach}
        bundle = extracted(folder / f"60ms-{size}-{reach}", **options)
        calls: dict[str, Any] = {
            "ours": partial(nas3d.load(bundle, "cpu", threads), *views),
            "SGBM": partial(Sgbm(reach).matcher.compute, *views),
        }
        ours, sgbm = (timing.median_ms for timing in time_in_turn(calls, 20, 4).values())
        rows[f"{size}, {reach} px, threads: {threads}"] = [ours, sgbm, sgbm / ours]
    table(["The 60ms network, from Python", "ms", "SGBM's ms", "Speed, SGBM = 1"], rows)


if __name__ == "__main__":
    run_parts(__doc__, {"extraction": extraction, "frontier": frontier, "sizes": sizes})
