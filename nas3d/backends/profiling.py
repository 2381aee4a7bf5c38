"""`nas3d.profile` and `nas3d.build`: what happens on the device. Imports no torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Literal, TypedDict, cast

from nas3d.artifacts.bundle import ENGINE, MANIFEST, Bundle, Conditions, Latency, TargetRecord
from nas3d.artifacts.files import check_file, read_arrays, write_atomically
from nas3d.artifacts.profile import (
    PROBE_GRAPHS,
    PROBE_INDEX,
    PROBE_INPUTS,
    Probe,
    Profile,
    read_probes,
)
from nas3d.artifacts.progress import progress
from nas3d.backends import trtexec
from nas3d.backends.engine import build_engine, engine_record, holds_engine
from nas3d.backends.model import Model, require_gpu_graph
from nas3d.backends.parity import require_parity
from nas3d.backends.registry import TENSORRT, conditions, local_target, open_runner
from nas3d.backends.runner import Feeds, Runner, Target
from nas3d.backends.timing import Timing, measure
from nas3d.errors import Nas3dError

_PROBE_SECONDS = 1.0


class ProfileResult(TargetRecord, Conditions):
    kind: Literal["profile"]
    out: str
    size: list[int]
    probes: int
    fastest_ms: float
    slowest_ms: float


class TimedBundle(TypedDict):
    bundle: str
    stated: Latency
    latency: Latency


class BundleResult(TimedBundle):
    kind: Literal["bundle"]


class BuildResult(TimedBundle):
    engine: str
    off_by: dict[str, float]


def profile(
    source: str | Path,
    out: str | Path | None = None,
    *,
    backend: str | None = None,
    threads: int | None = None,
    overwrite: bool = False,
) -> ProfileResult | BundleResult:
    """Time a folder of probes into the profile `out`, or time a bundle against its budget."""
    folder = Path(source)
    if (folder / MANIFEST).exists():
        if out is not None:
            raise Nas3dError(f"{folder} is a bundle, and only probes make a profile: omit --out")
        model = Model(Bundle.open(folder), backend, threads)
        check, subject = model.bundle.check(), f"{folder} on {model.target.backend}"
        require_parity(model.runner(check), check, model.manifest["tolerances"], subject)
        return {"kind": "bundle", **_time_bundle(model.bundle, model.runner)}
    if not (folder / PROBE_INDEX).exists():
        raise Nas3dError(f"{folder} is neither a bundle nor a folder made by `nas3d probes`")
    if out is None or (file := Path(out)).is_dir():
        raise Nas3dError("name the profile's file, as in --out device.json")
    check_file(file, overwrite, [folder], b'"conditions"')
    made = _time_probes(folder, backend, threads)
    write_atomically(file, made.to_bytes())
    times = [probe["median_ms"] for probe in made.probes]
    return {
        "kind": "profile",
        "out": str(out),
        "size": made.shape["size"],
        **made.target,
        **made.conditions,
        "probes": len(times),
        "fastest_ms": min(times),
        "slowest_ms": max(times),
    }


def time_probe(
    arch: Mapping[str, int | float | str],
    graph: bytes,
    target: Target,
    feeds: Feeds,
    seconds: float,
) -> Probe:
    timing = measure(open_runner(graph, target), feeds, seconds)
    return Probe(arch=dict(arch), median_ms=timing.median_ms, p95_ms=timing.p95_ms)


def _time_probes(folder: Path, backend: str | None, threads: int | None) -> Profile:
    index = read_probes(folder)
    graphs, precision = index["graphs"], index["precision"]
    imported = (folder / trtexec.TIMES).exists() and backend is None
    if imported:
        target, state = trtexec.read_device(folder, graphs[0]["file"], precision)
    else:
        target = local_target(backend, 1 if threads is None else threads, precision)
        state, feeds = conditions(target), read_arrays(folder / PROBE_INPUTS)
    probes: list[Probe] = []
    with progress("timing probes", len(graphs)) as bar:
        for graph in graphs:
            if imported:
                timing = Timing.of(trtexec.read_times(folder, graph["file"]))
                probe = Probe(arch=graph["arch"], median_ms=timing.median_ms, p95_ms=timing.p95_ms)
            else:
                model = (folder / PROBE_GRAPHS / graph["file"]).read_bytes()
                probe = time_probe(graph["arch"], model, target, feeds, _PROBE_SECONDS)
            probes.append(probe)
            bar.update()
    return Profile(index["space"], index["shape"], target.record(), state, probes)


def build(bundle: str | Path, *, overwrite: bool = False) -> BuildResult:
    """Build the bundle's TensorRT engine, check it against float32 outputs, and time it."""
    opened = Bundle.open(Path(bundle))
    latency = opened.manifest["latency"]
    target = local_target(TENSORRT, latency["threads"], latency["precision"])
    require_gpu_graph(opened)
    if not overwrite and holds_engine(opened):
        raise Nas3dError(f"{bundle} already holds {ENGINE}: pass --overwrite to build it again")
    result = _time_bundle(opened, build_engine(opened, target))
    record = engine_record(opened)
    assert record
    return {"engine": str(opened.folder / ENGINE), "off_by": record["off_by"], **result}


def _time_bundle(bundle: Bundle, runner: Runner) -> TimedBundle:
    """A latency that was only predicted for this target gives way to the measured one."""
    stated, target = bundle.manifest["latency"], asdict(runner.target)
    check = bundle.check()
    timing = measure(runner, {name: check[name] for name in runner.inputs})
    measured = {**asdict(timing), **target, **conditions(runner.target), "measured": True}
    latency = cast(Latency, {**stated, **measured})
    latency["over_budget"] = timing.p95_ms > (stated["budget_ms"] or timing.p95_ms)
    if not stated["measured"] and target.items() <= stated.items():
        bundle.restate(latency | {"predicted_ms": stated["median_ms"]})
    return {"bundle": str(bundle.folder), "stated": stated, "latency": latency}
