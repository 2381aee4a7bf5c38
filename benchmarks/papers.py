"""The published systems' figures in docs/benchmarks.md. Run `speed` on an idle machine.

NAS3D_DATA=DATA python benchmarks/papers.py FOLDER [PART ...]
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import data, extracted, run_parts, table

import nas3d
from nas3d.backends.registry import local_target, open_runner
from nas3d.backends.timing import time_in_turn
from nas3d.extraction.aim import Aim
from nas3d.extraction.subnets import Subnets
from nas3d.stereo.datasets.layouts import find_pairs
from nas3d.stereo.datasets.pairs import split_by_scene
from nas3d.stereo.evaluation import score_pairs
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


def learn(folder: Path, name: str, source: str, minutes: float) -> Any:
    keys = {"data": data() / source, "minutes": minutes, "threads": 1, "report": False}
    result = nas3d.search(name, folder / name, device="cpu", **keys)
    print(f"{name}: {result['steps']} steps")
    return result


def learn_stereo(folder: Path, name: str) -> None:
    """On the held-out pairs alone, also for a latency halfway between the two ends."""
    learn(folder, name, "middlebury/2006", 45)
    held_out = split_by_scene(find_pairs(data() / "middlebury/2006"), 0.25)[1]
    rows = {}

    def add(title: str, **aim: Any) -> None:
        options: dict[str, Any] = {"run": folder / name, "size": "384x480", "precision": "fp32"}
        model = nas3d.load(extracted(folder / f"{name}-{title}", **options, **aim), check=False)
        manifest, epe = model.manifest, score_pairs([model], held_out)[0]["epe"]
        rows[title] = [manifest["macs"] / 1e9, manifest["latency"]["median_ms"], epe]

    add("smallest", arch="smallest")
    add("largest", arch="largest")
    halfway = (rows["smallest"][1] + rows["largest"][1]) / 2
    add("between", latency=halfway / Aim(1).limit_ms)
    table([name, "GMAC", "ms", "EPE"], rows)


def learn_ct(folder: Path, name: str) -> None:
    test = learn(folder, name, "ct/adrenalmnist3d_64.npz", 30)["test"]
    table([name, "Test AUC", "From", "To"], {"Adrenal": [test["auc"], *test["auc_ci"]]}, 3)


if __name__ == "__main__":
    parts = {name: partial(learn_stereo, name=name) for name in ("easnet", "fadnetpp", "stereo")}
    parts |= {name: partial(learn_ct, name=name) for name in ("covidnet3d", "ct")}
    run_parts(__doc__, {"speed": speed, **parts})
