"""`nas3d.extract`: from a finished run and a budget to a bundle."""

from __future__ import annotations

import logging
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nas3d import __version__
from nas3d.artifacts import bundle
from nas3d.artifacts.files import array_bytes, check_free, locked, read_json
from nas3d.artifacts.profile import Profile
from nas3d.artifacts.run import SHIPPED_RUN, Record, read_scores
from nas3d.errors import Nas3dError
from nas3d.export.tensors import tensor_bytes
from nas3d.extraction.accuracy import AccuracyModel
from nas3d.extraction.budget import Amount, Budget
from nas3d.extraction.devices import Device, Elsewhere, ThisMachine
from nas3d.extraction.selection import Candidate, excess, require_fit, select, timed
from nas3d.extraction.subnets import Subnets
from nas3d.extraction.tuners import searcher_named
from nas3d.runtime.backends import CPU, local_target, precision_named
from nas3d.space import Arch, Space
from nas3d.tasks.task import Size
from nas3d.train.elastic import ELASTIC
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
    backend: str | None = None,
    threads: int | None = None,
    precision: str | None = None,
    profile: str | Path | None = None,
    data: str | Path | None = None,
    space: str | None = None,
    searcher: str = "evolution",
    seed: int = 0,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write the most accurate subnet within the budget to `out`, and return its manifest.

    Without `run`, the shipped stereo supernet serves. A plain number for `latency` is in
    milliseconds. `arch` skips the search: "smallest", "largest", an `arch.json` or a dict.
    With a `profile`, the budget is for the device that made it. `data` calibrates INT8.
    """
    budget = Budget.parse(latency, fps, macs, params)
    if arch is None and budget == Budget():
        raise Nas3dError("give a budget, such as --latency 100ms, or an architecture with --arch")
    search = searcher_named(searcher)
    check_free(Path(out), bundle.FILES, overwrite)
    if profile is None:
        target = local_target(backend, 1 if threads is None else threads, precision or "fp32")
        precision = target.precision
    elif backend is not None or threads is not None:
        raise Nas3dError(f"{profile} fixes the backend and threads: omit --backend and --threads")
    else:
        remote = Profile.load(Path(profile))
        precision = precision_named(precision or remote.target["precision"])

    trained = TrainedRun.open(SHIPPED_RUN if run is None else Path(run), space)
    task, folder = trained.task, None if data is None else Path(data)
    if folder and not task.replace_lost_data(folder) and precision != "int8":
        raise Nas3dError("--data only calibrates --precision int8; `nas3d adapt` trains on data")
    if profile is not None and "max_disparity" in remote.shape:
        size = remote.shape["size"] if size is None else size
        max_disparity = remote.shape["max_disparity"] if max_disparity is None else max_disparity
    subnets = Subnets(task, trained.space, task.shape(size, max_disparity), precision, folder)
    device: Device = (
        ThisMachine(subnets, target)
        if profile is None
        else Elsewhere(subnets, remote, Path(profile))
    )
    if device.target.backend == CPU and precision != "fp32":
        log.warning("%s saves time on a GPU; on a CPU it is slower than fp32", precision)

    wanted = None if arch is None else _named_arch(trained.space, arch)
    if wanted is not None:
        chosen = timed(device, wanted)
        require_fit(device, chosen, budget, "this architecture")
    if trained.config.strategy not in ELASTIC:
        chosen = _retrained(trained, device, budget, seed, wanted)
    elif wanted is None:
        error = AccuracyModel(trained.space, read_scores(trained.folder), task.error)
        chosen = select(device, error, budget, seed, search)
    return write_subnet(Path(out), device, chosen, trained.record, budget, overwrite)


def _retrained(
    trained: TrainedRun, device: Device, budget: Budget, seed: int, wanted: Arch | None
) -> Candidate:
    """A Gumbel run's best network that fits, or else the likeliest that does, trained now."""
    phases, space = trained.phases, trained.space
    known = phases.retrained()
    if wanted is None:
        for arch in known:
            candidate = timed(device, arch, phases.retrain(space, arch))
            if not excess(device, candidate, budget, "it"):
                return candidate
        chances = phases.chances(space)

        def surprise(arch: Arch) -> float:
            # Among equally likely ones, the larger is the better guess.
            picks = [(chances[n], options.index(arch[n])) for n, options in space.choices.items()]
            return -sum(math.log(table[index] + 1e-30) + 1e-3 * index for table, index in picks)

        wanted = select(device, surprise, budget, seed).exported.arch
    if space.active(wanted) not in map(space.active, known):
        log.warning("the run has no such trained network, so one is trained now and kept in it")
    with locked(trained.folder):
        candidate = timed(device, wanted, phases.retrain(space, wanted))
    require_fit(device, candidate, budget, "the retrained network")
    return candidate


def _named_arch(space: Space, arch: str | Path | Arch) -> Arch:
    if not isinstance(arch, str | Path):
        return space.check(arch)
    if arch in ("smallest", "largest"):
        return space.smallest() if arch == "smallest" else space.largest()
    if not (path := Path(arch)).is_file():
        raise Nas3dError(f"arch must be smallest, largest or an arch.json; {arch} is not a file")
    stored = read_json(path, {"space": dict, "arch": dict})
    return space.upgraded(stored["arch"], stored["space"], path)


def write_subnet(
    out: Path, device: Device, chosen: Candidate, record: Record, budget: Budget, overwrite: bool
) -> dict[str, Any]:
    """Check `chosen` against PyTorch, validate it, and write its bundle. Returns the manifest."""
    subnets, (exported, timing) = device.subnets, chosen
    task, cost = subnets.task, subnets.cost(exported.arch)
    expected, tolerances = subnets.checked(exported, device.target if timing.runs else None)
    manifest = {
        "task": task.name,
        "nas3d": __version__,
        "space": subnets.space.identity,
        "unused": sorted(exported.arch.keys() - subnets.space.active(exported.arch)),
        "preprocessing": subnets.shape,
        **task.description(subnets.space),
        "macs": int(cost["macs"]),
        "params": int(cost["params"]),
        "validation": {name: round(x, 4) for name, x in task.validate(exported.network).items()},
        "tolerances": tolerances,
        "latency": {
            "budget_ms": budget.latency_ms if math.isfinite(budget.latency_ms) else None,
            **asdict(timing),
            "measured": timing.runs > 0,
            **asdict(device.target),
            **device.conditions,
            "size": list(subnets.shape["size"]),
        },
        "seen": {key: record.seen.get(key, []) for key in ("salt", "hashes", "inherited")},
    }
    files = {
        bundle.MODEL: exported.onnx,
        bundle.WEIGHTS: tensor_bytes(exported.network.state_dict()),
        bundle.CHECK: array_bytes(subnets.feeds | expected),
    }
    bundle.write_bundle(out, manifest, exported.arch, files, overwrite)
    return manifest
