"""`nas3d.extract`: from a finished run and a budget to a bundle."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import cast

from nas3d import __version__
from nas3d.artifacts import bundle
from nas3d.artifacts.bundle import Frontier, Latency, Manifest
from nas3d.artifacts.files import array_bytes, check_free, locked, read_json
from nas3d.artifacts.profile import Profile
from nas3d.artifacts.run import BUNDLE, Record, read_scores
from nas3d.artifacts.seen import cases_of, same_data
from nas3d.artifacts.tensors import tensor_bytes
from nas3d.backends.registry import backend_named, local_target, precision_named, rival_targets
from nas3d.backends.runner import Target
from nas3d.errors import Nas3dError
from nas3d.extraction.accuracy import AccuracyModel
from nas3d.extraction.budget import Amount, Budget
from nas3d.extraction.devices import Device, Elsewhere, ThisMachine
from nas3d.extraction.exporter import Size, exporter_of
from nas3d.extraction.frontier import frontier
from nas3d.extraction.rivals import best_of
from nas3d.extraction.selection import Candidate, OverBudget, excess, require_fit, select, timed
from nas3d.extraction.subnets import Subnets
from nas3d.extraction.tuners import searcher_named
from nas3d.products import SHIPPED_RUN
from nas3d.space import Arch, Space
from nas3d.train.elastic import ELASTIC
from nas3d.train.finished import TrainedRun
from nas3d.train.recipe import Recipe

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
    data: str | Path | Sequence[str | Path] | None = None,
    space: str | None = None,
    searcher: str = "evolution",
    seed: int = 0,
    overwrite: bool = False,
) -> Manifest:
    """Write the most accurate subnet within the budget to `out`, and return its manifest.

    Without `run`, the shipped stereo supernet serves. A plain number for `latency` is in
    milliseconds. `arch` skips the search: "smallest", "largest", an `arch.json` or a dict.
    `precision` is by default the one whose network validates best within the latency.
    With a `profile`, the budget is for the device that made it. `data` calibrates INT8, and
    gives a Gumbel run its training data again if it has to train a network.
    """
    budget = Budget.parse(latency, fps, macs, params)
    if arch is None and budget == Budget():
        raise Nas3dError("give a budget, such as --latency 100ms, or an architecture with --arch")
    search = searcher_named(searcher)
    check_free(Path(out), bundle.FILES, overwrite)
    automatic = precision is None or precision.lower() == "auto"
    precision = None if automatic else precision
    if profile is None:
        target = local_target(backend, 1 if threads is None else threads, precision or "fp32")
        precision = target.precision
    elif backend is not None or threads is not None:
        raise Nas3dError(f"{profile} fixes the backend and threads: omit --backend and --threads")
    else:
        remote = Profile.load(Path(profile))
        precision = precision_named(precision or remote.target["precision"])
        target = Target(**remote.target)

    trained = TrainedRun.open(SHIPPED_RUN if run is None else Path(run), space)
    if Path(out).resolve() in (trained.folder.resolve(), (trained.folder / BUNDLE).resolve()):
        raise Nas3dError(f"{out} belongs to the run: choose another --out")
    folders = (Path(data),) if isinstance(data, str | Path) else tuple(map(Path, data or ()))
    elastic, rivals = trained.config.strategy in ELASTIC, []
    if profile is None and math.isfinite(budget.latency_ms):
        rivals = rival_targets(target, backend is None or backend.lower() == "auto", automatic)
    tries_int8 = any(rival.precision == "int8" for rival in rivals)
    if folders and (replaced := trained.task.with_replaced_data(folders)):
        trained = replace(trained, task=replaced)
    elif (
        folders
        and precision != "int8"
        and not tries_int8
        and (elastic or trained.task.keeps_training_data)
    ):
        raise Nas3dError("--data only calibrates --precision int8; `nas3d adapt` trains on data")
    task = trained.task
    if profile is not None and "max_disparity" in remote.shape:
        size = remote.shape["size"] if size is None else size
        max_disparity = remote.shape["max_disparity"] if max_disparity is None else max_disparity
    shape = exporter_of(task, trained.space).shape(size, max_disparity)
    subnets = Subnets(
        task, trained.space, shape, precision, next(iter(folders), None), target.backend
    )
    device: Device = (
        ThisMachine(subnets, target)
        if profile is None
        else Elsewhere(subnets, remote, Path(profile))
    )
    if precision not in backend_named(device.target.backend).precisions:
        log.warning("%s saves no time on %s", precision, device.target.backend)

    wanted = None if arch is None else _named_arch(trained.space, arch)

    def choose(device: Device) -> Candidate:
        if isinstance(task, Recipe):
            return _first_that_fits(trained, task, device, budget, wanted)
        if wanted is not None:
            require_fit(device, chosen := timed(device, wanted), budget, "this architecture")
            if elastic:
                return chosen
        if not elastic:
            return _retrained(trained, device, budget, seed, wanted, folders)
        error = AccuracyModel(trained.space, read_scores(trained.folder), task.error)
        return select(device, error, budget, seed, search)

    device, chosen = best_of(device, rivals, choose, can_grow=elastic and wanted is None)
    profiled = profile is not None or (wanted is None and math.isfinite(budget.latency_ms))
    among = frontier(device, read_scores(trained.folder), chosen, profiled) if elastic else None
    return write_subnet(Path(out), device, chosen, trained.record, budget, overwrite, among)


def _first_that_fits(
    trained: TrainedRun, task: Recipe, device: Device, budget: Budget, wanted: Arch | None
) -> Candidate:
    """Of a recipe's networks, or of those whose main architecture is the `wanted` one."""
    active, refusals = trained.space.active, []
    for arch, network in task.networks(trained.config):
        if wanted is None or active(arch) == active(wanted):
            candidate = timed(device, arch, network)
            if not (reason := excess(device, candidate, budget, "the run's fastest network")):
                return candidate
            refusals.append((candidate.timing.p95_ms, reason))
    if not refusals:
        raise Nas3dError(
            f"{trained.folder} has not trained that architecture: search with `pinned`"
        )
    raise OverBudget(min(refusals)[1])


def _retrained(
    trained: TrainedRun,
    device: Device,
    budget: Budget,
    seed: int,
    wanted: Arch | None,
    data: tuple[Path, ...],
) -> Candidate:
    """A Gumbel run's best network that fits, or else the likeliest that does, trained now."""
    phases, space = trained.phases, trained.space
    known = phases.retrained()
    if wanted is None:
        for arch in known:
            candidate = timed(device, arch, phases.retrain(space, arch))
            if not excess(device, candidate, budget, "it"):
                return candidate
        probabilities = phases.probabilities(space)

        def negative_log_likelihood(arch: Arch) -> float:
            # Among equally likely ones, the larger is the better guess.
            picks = [
                (probabilities[n], options.index(arch[n])) for n, options in space.choices.items()
            ]
            return -sum(math.log(table[index] + 1e-30) + 1e-3 * index for table, index in picks)

        wanted = select(device, negative_log_likelihood, budget, seed).exported.arch
    if space.active(wanted) not in map(space.active, known):
        phases = _with_training_data(trained, data).phases
        log.warning("the run has no such trained network, so one is trained now and kept in it")
    with locked(trained.folder):
        candidate = timed(device, wanted, phases.retrain(space, wanted))
    require_fit(device, candidate, budget, "the retrained network")
    return candidate


def _with_training_data(trained: TrainedRun, data: tuple[Path, ...]) -> TrainedRun:
    seen = trained.record.seen
    if trained.task.keeps_training_data or not seen["hashes"]:
        return trained
    task = replace(trained.task, data=data)
    if not data or not same_data(seen, task.seen(seen["salt"])):
        raise Nas3dError(
            f"{trained.folder} has to train a network for this, on the data of its search: "
            f"give {'that, not other data,' if data else 'it'} with --data"
        )
    return replace(trained, task=task)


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
    out: Path,
    device: Device,
    chosen: Candidate,
    record: Record,
    budget: Budget,
    overwrite: bool,
    among: Frontier | None = None,
) -> Manifest:
    """Check `chosen` against PyTorch, validate it, and write its bundle. Returns the manifest."""
    subnets, (exported, timing) = device.subnets, chosen
    task, cost = subnets.task, exported.cost
    expected, tolerances = subnets.checked(exported, device.target if timing.runs else None)
    latency = {
        "budget_ms": budget.latency_ms if math.isfinite(budget.latency_ms) else None,
        **asdict(timing),
        "measured": timing.runs > 0,
        **asdict(device.target),
        **device.conditions,
        "size": list(subnets.shape["size"]),
    }
    manifest = Manifest(
        task=task.name,
        nas3d=__version__,
        space=subnets.space.identity,
        unused=sorted(exported.arch.keys() - subnets.space.active(exported.arch)),
        preprocessing=subnets.shape,
        macs=int(cost["macs"]),
        params=int(cost["params"]),
        validation={name: round(x, 4) for name, x in subnets.validate(exported).items()},
        frontier=among,
        tolerances=tolerances,
        cpu_only=subnets.cpu_only,
        latency=cast(Latency, latency),
        seen={**cases_of(record.seen), "inherited": record.seen.get("inherited", [])},
    )
    manifest = cast(Manifest, {**manifest, **subnets.exporter.description(exported.network)})
    files = {
        bundle.MODEL: exported.onnx,
        bundle.WEIGHTS: tensor_bytes(exported.network.state_dict()),
        bundle.CHECK: array_bytes(subnets.feeds | expected),
    }
    bundle.write_bundle(out, manifest, exported.arch, files, overwrite)
    return manifest
