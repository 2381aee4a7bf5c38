"""The frontier on this machine's GPU, in FP16 at 384x768, for docs/benchmarks.md.

python benchmarks/gpu.py FOLDER
"""

import sys
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, Popen

import cv2
from common import run_parts, table

import nas3d
from nas3d.backends.timing import time_in_turn
from nas3d.stereo.datasets.bundled import motorcycle

SUBNETS = ("arch=smallest", "macs=1G", "macs=3G", "macs=10G", "arch=largest")


def frontier(folder: Path) -> None:
    extract = [sys.executable, "-m", "nas3d", "extract", "--precision=fp16", "--overwrite"]
    extractions = [
        Popen([*extract, f"--{name}", f"--out={folder / name}"], stdout=DEVNULL) for name in SUBNETS
    ]
    if {extraction.wait() for extraction in extractions} != {0}:
        sys.exit("an extraction failed")
    views, rows = [cv2.resize(view, (768, 384)) for view in motorcycle()[:2]], {}
    for name in SUBNETS:
        model = nas3d.load(folder / name)
        calls = {"graph": partial(model.runner, model.runner.inputs), "": partial(model, *views)}
        times = [timing.median_ms for timing in time_in_turn(calls, 200).values()]
        rows[name] = [model.manifest["macs"] / 1e9, model.manifest["validation"]["bad2"], *times]
    print(model.target)
    table(["Subnet", "GMAC", "Validation bad-2", "Graph ms", "model(left, right) ms"], rows)


if __name__ == "__main__":
    run_parts(__doc__, {"frontier": frontier})
