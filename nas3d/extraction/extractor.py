"""`nas3d.extract`: from a finished run and a budget to a bundle."""

from __future__ import annotations

import io
import logging
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from nas3d import __version__
from nas3d.artifacts import bundle
from nas3d.artifacts.files import check_free, read_json
from nas3d.artifacts.run import SHIPPED_RUN, Record, locked, read_scores
from nas3d.errors import Nas3dError
from nas3d.export.tensors import tensor_bytes
from nas3d.extraction.accuracy import AccuracyModel
from nas3d.extraction.budget import Amount, Budget
from nas3d.extraction.selection import excess, require_fit, select
from nas3d.extraction.subnets import Exported, Subnets
from nas3d.runtime.runner import local_target
from nas3d.search_spaces import check_space
from nas3d.space import Arch, Space
from nas3d.tasks.task import Size
from nas3d.train.finished import TrainedRun

log = logging.getLogger("nas3d")


def extract(
    out: str | Path,
    *,
    run: str | Path | None = None,
    latency: Amount = None,
    fps: Amount = None,
    macs: Amount = None,
    params: Amount = None,
    arch: str | Path | Arch | None = None,
    size: Size = None,
    max_disparity: int | None = None,
    backend: str = "cpu",
    threads: int = 1,
    space: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write the most accurate subnet within the budget to `out`, and return its manifest.

    Without `run`, the shipped stereo supernet serves. A plain number for `latency` is in
    milliseconds. `arch` skips the search: "smallest", "largest", an `arch.json` or a dict.
    """
    budget = Budget.parse(latency, fps, macs, params)
    if arch is None and budget == Budget():
        raise Nas3dError("give a budget, such as --latency 100ms, or an architecture with --arch")
    target = local_target(backend, threads)
    check_free(Path(out), bundle.FILES, overwrite)
    trained = TrainedRun.open(SHIPPED_RUN if run is None else Path(run), space)
    task = trained.task
    subnets = Subnets(task, trained.space, task.shape(size, max_disparity), target)
    if arch is not None:
        chosen = subnets.export(_named_arch(trained.space, arch))
        require_fit(subnets, chosen, budget, "this architecture")
    if trained.config.strategy != "elastic":
        chosen = _retrained(trained, subnets, budget, seed, None if arch is None else chosen.arch)
    elif arch is None:
        error = AccuracyModel(trained.space, read_scores(trained.folder), task.objective)
        chosen = select(subnets, error, budget, seed)
    return write_subnet(Path(out), subnets, chosen, trained.record, budget, overwrite)


def _retrained(
    trained: TrainedRun, subnets: Subnets, budget: Budget, seed: int, wanted: Arch | None
) -> Exported:
    """A Gumbel run's best network that fits, or else the likeliest that does, trained now."""
    phases, space = trained.phases, trained.space
    known = phases.retrained()
    if wanted is None:
        for arch in known:
            exported = subnets.export(arch, phases.retrain(space, arch))
            if not excess(subnets, exported, budget, "it"):
                return exported
        chances = phases.chances(space)

        def surprise(arch: Arch) -> float:
            # Among equally likely ones, the larger is the better guess.
            picks = [(chances[n], options.index(arch[n])) for n, options in space.choices.items()]
            return -sum(math.log(table[index] + 1e-30) + 1e-3 * index for table, index in picks)

        wanted = select(subnets, surprise, budget, seed).arch
    if space.active(wanted) not in map(space.active, known):
        log.warning("the run has no such trained network, so one is trained now and kept in it")
    with locked(trained.folder):
        exported = subnets.export(wanted, phases.retrain(space, wanted))
    require_fit(subnets, exported, budget, "the retrained network")
    return exported


def _named_arch(space: Space, arch: str | Path | Arch) -> Arch:
    if not isinstance(arch, str | Path):
        return space.check(arch)
    if arch in ("smallest", "largest"):
        return space.smallest() if arch == "smallest" else space.largest()
    if not (path := Path(arch)).is_file():
        raise Nas3dError(f"arch must be smallest, largest or an arch.json; {arch} is not a file")
    stored = read_json(path, {"space": dict, "arch": dict})
    check_space(space, stored["space"], path)
    try:
        return space.check(stored["arch"])
    except Nas3dError as error:
        raise Nas3dError(f"{path}: {error}") from error


def write_subnet(
    out: Path, subnets: Subnets, chosen: Exported, record: Record, budget: Budget, overwrite: bool
) -> dict[str, Any]:
    """Check `chosen` against PyTorch, validate it, and write its bundle. Returns the manifest."""
    task, timing, cost = subnets.task, chosen.timing, subnets.cost(chosen.arch)
    check = io.BytesIO()
    arrays: dict[str, Any] = subnets.feeds | subnets.checked_outputs(chosen)
    np.savez_compressed(check, **arrays)
    manifest = {
        "task": task.name,
        "nas3d": __version__,
        "space": subnets.space.identity,
        "preprocessing": subnets.shape,
        **task.description(subnets.space),
        "macs": int(cost["macs"]),
        "params": int(cost["params"]),
        "validation": {name: round(x, 4) for name, x in task.validate(chosen.network).items()},
        "latency": {
            "budget_ms": budget.latency_ms if math.isfinite(budget.latency_ms) else None,
            "median_ms": timing.median_ms,
            "p95_ms": timing.p95_ms,
            "runs": timing.runs,
            "measured": True,
            **asdict(timing.target),
            "size": list(timing.size),
        },
        "seen": {key: record.seen[key] for key in ("salt", "hashes")},
    }
    files = {
        bundle.MODEL: chosen.onnx,
        bundle.WEIGHTS: tensor_bytes(chosen.network.state_dict()),
        bundle.CHECK: check.getvalue(),
    }
    bundle.write_bundle(out, manifest, chosen.arch, files, overwrite)
    return manifest
