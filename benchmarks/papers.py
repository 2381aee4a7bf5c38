"""EASNet's and FADNet++'s figures in docs/benchmarks.md. Run `speed` on an idle machine.

NAS3D_DATA=DATA python benchmarks/papers.py FOLDER [PART ...]
"""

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
from nas3d.train.finished import TrainedRun

# Minutes on one core, with 15 real scenes, are too few for the papers' recipes.
_QUICK = {"optimizer": "muon", "learning_rate": 4e-3, "decay": "linear", "scored_subnets": 2}
_QUICK |= {"geometry": "varied", "real_share": 0.5, "max_disparity": 80, "loss": "robust"}
_QUICK |= {"lighten": "no", "shards": 1, "calibration_batches": 12, "precision": "auto"}
LEARNERS: dict[str, dict[str, Any]] = {
    "easnet": _QUICK | {"crop": "96x288", "steps": 400, "strategy": "elastic", "phases": [{}]},
    "fadnetpp": _QUICK | {"space_options": {"variant": "s"}, "crop": "128x256", "steps": 1600},
}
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
    keys = LEARNERS[name] | {
        "data": data() / "middlebury/2006",
        "validation_share": 0.25,
        "report": "no",
    }
    if name == "easnet":  # its smallest subnet alone
        keys["pinned"] = fresh_space(*load_config(name, {})).smallest()
    result = nas3d.search(name, folder / name, threads=1, device="cpu", **keys)
    assert result["kind"] == "supernet"
    truths = [
        b["disparity"].numpy() for b in TrainedRun.open(folder / name).task.validation_batches()
    ]
    known = [truth[np.isfinite(truth)] for truth in truths]
    rows = {"the network": [result["smallest"]["epe"]]}
    overall = np.median(np.concatenate(known))
    rows["the best constant"] = [np.mean([np.abs(x - overall).mean() for x in known])]
    rows["each pair's own"] = [np.mean([np.abs(x - np.median(x)).mean() for x in known])]
    table([f"{name}, {result['steps']} steps", "Validation EPE"], rows)


if __name__ == "__main__":
    run_parts(__doc__, {"speed": speed} | {name: partial(learn, name=name) for name in LEARNERS})
