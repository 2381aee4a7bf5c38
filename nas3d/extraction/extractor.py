"""`nas3d.extract`: from a trained supernet and a budget to a bundle, without training."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch

from nas3d import __version__
from nas3d.artifacts import bundle
from nas3d.artifacts.files import check_free, read_json
from nas3d.artifacts.run import SHIPPED_RUN
from nas3d.errors import Nas3dError
from nas3d.extraction.accuracy import AccuracyModel
from nas3d.extraction.budget import Amount, Budget, parse_shape
from nas3d.extraction.selection import require_fit, select
from nas3d.extraction.subnets import Exported, Subnets
from nas3d.runtime.runner import local_target
from nas3d.space import Arch, Space
from nas3d.train.storage import TrainedRun, check_space


def extract(
    out: str | Path,
    *,
    run: str | Path | None = None,
    latency: Amount = None,
    fps: Amount = None,
    macs: Amount = None,
    params: Amount = None,
    arch: str | Path | Arch | None = None,
    size: str | Sequence[int] = (384, 768),
    max_disparity: int = 192,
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
    budget, shape = Budget.parse(latency, fps, macs, params), parse_shape(size, max_disparity)
    if arch is None and budget == Budget():
        raise Nas3dError("give a budget, such as --latency 100ms, or an architecture with --arch")
    target = local_target(backend, threads)
    check_free(Path(out), bundle.FILES, overwrite)
    trained = TrainedRun.open(SHIPPED_RUN if run is None else Path(run), space)
    subnets = Subnets(trained, shape, target)
    if arch is None:
        error = AccuracyModel(trained.space, trained.scores, trained.task.objective)
        chosen = select(subnets, error, budget, seed)
    else:
        chosen = subnets.export(_named_arch(trained.space, arch))
        require_fit(subnets, chosen, budget, "this architecture")

    check = io.BytesIO()
    arrays: dict[str, Any] = subnets.feeds | subnets.checked_outputs(chosen)
    np.savez_compressed(check, **arrays)
    files = {
        bundle.MODEL: chosen.onnx,
        bundle.WEIGHTS: safetensors.torch.save(chosen.network.state_dict()),
        bundle.CHECK: check.getvalue(),
    }
    manifest = _manifest(subnets, chosen, budget)
    bundle.write_bundle(Path(out), manifest, chosen.arch, files, overwrite)
    return manifest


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


def _manifest(subnets: Subnets, chosen: Exported, budget: Budget) -> dict[str, Any]:
    run, timing, cost = subnets.run, chosen.timing, subnets.cost(chosen.arch)
    figures = run.task.validate(chosen.network, run.samples)
    return {
        "task": run.task.name,
        "nas3d": __version__,
        "space": run.space.identity,
        "preprocessing": subnets.shape,
        "macs": int(cost["macs"]),
        "params": int(cost["params"]),
        "validation": {name: round(value, 3) for name, value in figures.items()},
        "latency": {
            "budget_ms": budget.latency_ms if math.isfinite(budget.latency_ms) else None,
            "median_ms": timing.median_ms,
            "p95_ms": timing.p95_ms,
            "runs": timing.runs,
            "measured": True,
            **asdict(timing.target),
            "size": list(timing.size),
        },
        "seen": run.record.seen,
    }
