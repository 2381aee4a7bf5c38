"""The published systems' figures in docs/benchmarks.md. Run `speed` on an idle machine.

NAS3D_DATA=DATA [MINUTES=45] python benchmarks/papers.py FOLDER [PART ...]
"""

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import data, run_parts, table

import nas3d
from nas3d.backends.registry import local_target, open_runner
from nas3d.backends.timing import time_in_turn
from nas3d.extraction.subnets import Subnets
from nas3d.train.config import fresh_space, load_config

NETWORKS = {
    "Default, largest": ("stereo", {}, 1),
    "EASNet, smallest": ("easnet", {}, 0),
    "EASNet, largest": ("easnet", {}, 1),
    **{f"FADNet++ {v}": ("fadnetpp", {"variant": v}, 1) for v in ("T", "S", "M", "full")},
}


@torch.no_grad()
def speed(_: Path) -> None:
    """With fresh weights, which take as long as trained ones."""
    torch.set_num_threads(1)
    rows = {}
    for name, (recipe, options, size) in NETWORKS.items():
        few = {"batch_size": 2, "crop": "192x192", "calibration_batches": 1, "validation_scenes": 1}
        config, task = load_config(recipe, few | {"space_options": options})
        space = fresh_space(config, task)
        subnets, arch = (
            Subnets(task, space),
            space.sample(np.random.default_rng(), size),
        )
        exported = subnets.export(arch)
        calls: dict[str, Any] = {
            "graph": partial(open_runner(exported.onnx, local_target("cpu")), subnets.feeds),
            "eager": partial(
                subnets.exporter.graph(exported.network, subnets.shape), *subnets.inputs.values()
            ),
        }
        cost, times = subnets.cost(arch), time_in_turn(calls, 20, 4)
        rows[name] = [
            cost["params"] / 1e6,
            cost["macs"] / 1e9,
            *(t.median_ms for t in times.values()),
        ]
    table(["384x768", "M parameters", "GMAC", "Graph ms", "Eager ms"], rows)


def learn(folder: Path, name: str) -> None:
    minutes = float(os.environ.get("MINUTES", 30 if name == "covidnet3d" else 45))
    source = "ct/adrenalmnist3d_64.npz" if name == "covidnet3d" else "middlebury/2006"
    keys = {"data": data() / source, "minutes": minutes, "threads": 1, "report": False}
    result: Any = nas3d.search(name, folder / name, device="cpu", **keys)
    title = f"{name}, {minutes:g} minutes, {result['steps']} steps"
    if name == "covidnet3d":
        table([title, "Test AUC"], {"S": [result["test"]["auc"]]}, 3)
    else:
        table([title, "Validation EPE"], {k: [result[k]["epe"]] for k in ("smallest", "largest")})


if __name__ == "__main__":
    learners = {name: partial(learn, name=name) for name in ("easnet", "fadnetpp", "covidnet3d")}
    run_parts(__doc__, {"speed": speed} | learners)
