"""`nas3d.profile` and `nas3d.build`: what happens on the device. Imports no torch."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

from nas3d.artifacts.bundle import ENGINE, MANIFEST, Bundle
from nas3d.artifacts.files import check_free, read_arrays, write_atomically
from nas3d.artifacts.profile import (
    PROBE_GRAPHS,
    PROBE_INDEX,
    PROBE_INPUTS,
    Probe,
    Profile,
    read_probes,
)
from nas3d.artifacts.progress import progress
from nas3d.errors import Nas3dError
from nas3d.runtime import trtexec
from nas3d.runtime.backends import TENSORRT, conditions, local_target, open_runner
from nas3d.runtime.engine import build_engine, engine_record
from nas3d.runtime.model import Model
from nas3d.runtime.parity import require_parity
from nas3d.runtime.runner import Runner
from nas3d.runtime.timing import Timing, measure

_PROBE_SECONDS = 1.0


def profile(
    source: str | Path,
    out: str | Path | None = None,
    *,
    backend: str | None = None,
    threads: int | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Time a folder of probes into the profile `out`, or time a bundle against its budget."""
    folder = Path(source)
    if (folder / MANIFEST).exists():
        if out is not None:
            raise Nas3dError(f"{folder} is a bundle, and only probes make a profile: omit --out")
        model = Model(Bundle.open(folder), backend, threads)
        check, subject = model.bundle.check(), f"{folder} on {model.target.backend}"
        require_parity(model.runner(check), check, model.manifest["tolerances"], subject)
        return _time_bundle(model.bundle, model.runner)
    if not (folder / PROBE_INDEX).exists():
        raise Nas3dError(f"{folder} is neither a bundle nor a folder made by `nas3d probes`")
    if out is None or (file := Path(out)).is_dir():
        raise Nas3dError("name the profile's file, as in --out device.json")
    check_free(file.parent, [file.name], overwrite)
    made = _time_probes(folder, backend, threads)
    write_atomically(file, made.to_bytes())
    times = [probe["median_ms"] for probe in made.probes]
    figures = {"probes": len(times), "fastest_ms": min(times), "slowest_ms": max(times)}
    return {"out": str(out), "size": made.shape["size"]} | made.target | made.conditions | figures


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
            else:
                runner = open_runner((folder / PROBE_GRAPHS / graph["file"]).read_bytes(), target)
                timing = measure(runner, feeds, _PROBE_SECONDS)
            probes.append(
                Probe(arch=graph["arch"], median_ms=timing.median_ms, p95_ms=timing.p95_ms)
            )
            bar.update()
    return Profile(index["space"], index["shape"], asdict(target), state, probes)


def build(bundle: str | Path, *, overwrite: bool = False) -> dict[str, Any]:
    """Build the bundle's TensorRT engine, check it against float32 outputs, and time it."""
    opened = Bundle.open(Path(bundle))
    latency = opened.manifest["latency"]
    target = local_target(TENSORRT, latency["threads"], latency["precision"])
    if not overwrite and engine_record(opened) and (opened.folder / ENGINE).exists():
        raise Nas3dError(f"{bundle} already holds {ENGINE}: pass --overwrite to build it again")
    result = _time_bundle(opened, build_engine(opened, target))
    record = engine_record(opened) or {}
    return {"engine": str(opened.folder / ENGINE), "off_by": record["off_by"]} | result


def _time_bundle(bundle: Bundle, runner: Runner) -> dict[str, Any]:
    """A latency that was only predicted for this target gives way to the measured one."""
    stated, target = bundle.manifest["latency"], asdict(runner.target)
    check = bundle.check()
    timing = measure(runner, {name: check[name] for name in runner.inputs})
    latency = stated | asdict(timing) | target | conditions(runner.target) | {"measured": True}
    latency["over_budget"] = timing.p95_ms > (stated["budget_ms"] or timing.p95_ms)
    if not stated["measured"] and target.items() <= stated.items():
        bundle.restate(latency | {"predicted_ms": stated["median_ms"]})
    return {"bundle": str(bundle.folder), "stated": stated, "latency": latency}
