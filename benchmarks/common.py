"""What the benchmarks share."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import nas3d
from nas3d.artifacts.bundle import Bundle
from nas3d.stereo.datasets.layouts import find_pairs
from nas3d.stereo.datasets.pairs import PairFiles
from nas3d.stereo.evaluation import Matcher, score_pairs

BUDGETS = ("40ms", "60ms", "100ms", "200ms", "400ms", "600ms")  # of the frontier
SCORED_SIZE = "544x1280"  # holds every pair of the sets
# A child's peak memory starts at its parent's, so a small parent stands between.
_PARENT = (
    "import resource as r, subprocess, sys; subprocess.check_call(sys.argv[1:]); "
    "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
)
# A command is one call of a verb. This also prints how long that takes, once it is imported.
_CHILD = (
    "import sys, time, nas3d, nas3d.__main__ as cli; "
    "getattr(nas3d, sys.argv[1].replace('predict', 'load')); start = time.monotonic()\n"
    "try: cli.main()\nfinally: print(time.monotonic() - start)"
)
_SETS = {
    "Middlebury": ("middlebury/2003", "middlebury/2005"),
    "MiddEval3": ("middeval3",),
    "KITTI": ("kitti2015",),
    "ETH3D": ("eth3d",),
}


def data() -> Path:
    return Path(os.environ["NAS3D_DATA"])


def stereo_sets() -> dict[str, list[PairFiles]]:
    return {
        name: [pair for folder in folders for pair in find_pairs(data() / folder)]
        for name, folders in _SETS.items()
    }


def errors(match: Matcher, figure: str = "bad2") -> np.ndarray:
    return np.array([score_pairs([match], pairs)[0][figure] for pairs in stereo_sets().values()])


def matcher(bundle: Path, backend: str = "cpu") -> Matcher:
    return nas3d.load(bundle, backend, check=False)


def extracted(out: Path, like: Path | None = None, **options: Any) -> Path:
    """A bundle for the CPU, unless an earlier run of the benchmark left it there.

    It may have the architecture and precision of the bundle `like`.
    """
    if like is not None:
        precision = Bundle.open(like).manifest["latency"]["precision"]
        options |= {"arch": like / "arch.json", "precision": precision}
    if not out.exists():
        nas3d.extract(out, backend="cpu", **options)
    return out


def command(*arguments: object) -> dict[str, Any]:
    """A command's result, with its wall time, its Python verb's, and peak memory."""
    start = time.monotonic()
    words = [sys.executable, "-c", _PARENT, sys.executable, "-c", _CHILD, *map(str, arguments)]
    result, verb_seconds, peak_kb = subprocess.check_output([*words, "--json"]).splitlines()
    figures = {"seconds": time.monotonic() - start, "peak_gb": int(peak_kb) / 2**20}
    return json.loads(result) | figures | {"verb_seconds": float(verb_seconds)}


def table(header: list[str], rows: Mapping[str, Any], digits: int = 2) -> None:
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for name, values in rows.items():
        print(f"| {name} | " + " | ".join(f"{x:.{digits}f}" for x in values) + " |", flush=True)


def run_parts(description: str, parts: Mapping[str, Callable[[Path], None]]) -> None:
    """The command line is `FOLDER [PART ...]`. The folder keeps bundles and runs for next time."""
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(parts):
        sys.exit(f"{description}\nParts: {', '.join(parts)}")
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or parts:
        parts[name](folder)
