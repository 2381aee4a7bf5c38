"""A bundle's TensorRT engine: built on its device, checked, and kept in the bundle."""

from __future__ import annotations

import logging
from typing import TypedDict, cast

from nas3d.artifacts.bundle import ENGINE, ENGINE_RECORD, MODEL, Bundle
from nas3d.artifacts.files import checksum, new_results, read_json, write_atomically, write_json
from nas3d.backends import tensorrt_builder
from nas3d.backends.parity import require_parity
from nas3d.backends.runner import Runner, Target
from nas3d.backends.tensorrt_runner import TensorRtRunner
from nas3d.errors import Nas3dError

log = logging.getLogger("nas3d")


class EngineRecord(TypedDict):
    tensorrt: str
    device: str
    graph: str
    checksum: str
    off_by: dict[str, float]


def engine_record(bundle: Bundle) -> EngineRecord | None:
    """What is known of the bundle's engine, if it has one of its present graph."""
    if not (bundle.folder / ENGINE_RECORD).exists():
        return None
    fields = dict.fromkeys(("tensorrt", "device", "graph", "checksum"), str)
    record = read_json(bundle.folder / ENGINE_RECORD, fields, sealed=True)
    return (
        cast(EngineRecord, record)
        if record["graph"] == bundle.manifest["checksums"][MODEL]
        else None
    )


def holds_engine(bundle: Bundle) -> bool:
    """Whether building would replace an engine that is current, or one that nas3d did not build."""
    foreign = not (bundle.folder / ENGINE_RECORD).exists()
    return (bundle.folder / ENGINE).exists() and (foreign or engine_record(bundle) is not None)


def build_engine(bundle: Bundle, target: Target) -> Runner:
    """Replaces the bundle's engine, but only by one that gives the bundle's check outputs."""
    log.info("building a TensorRT engine for %s, which can take minutes", target.device)
    plan = tensorrt_builder.build_plan((bundle.folder / MODEL).read_bytes(), target)
    runner, check = TensorRtRunner(plan, target), bundle.check()
    subject = f"the {target.precision.upper()} engine of {bundle.folder}"
    record = {
        "tensorrt": tensorrt_builder.version(),
        "device": target.device,
        "graph": bundle.manifest["checksums"][MODEL],
        "off_by": require_parity(runner(check), check, bundle.manifest["tolerances"], subject),
    }
    with new_results(bundle.folder, (ENGINE, ENGINE_RECORD), overwrite=True) as draft:
        write_atomically(draft / ENGINE, plan)
        write_json(draft / ENGINE_RECORD, record | {"checksum": checksum(draft / ENGINE)}, True)
    return runner


def open_engine(bundle: Bundle, target: Target) -> Runner:
    """The bundle's engine, built now if it has none."""
    record, path = engine_record(bundle), bundle.folder / ENGINE
    if not holds_engine(bundle):
        return build_engine(bundle, target)
    advice = f"rebuild it here with `nas3d build {bundle.folder} --overwrite`"
    if record is None:
        raise Nas3dError(f"{path} was not built by nas3d: move it away, or {advice}")
    made, here = (record["tensorrt"], record["device"]), (tensorrt_builder.version(), target.device)
    if made != here:
        made_for, found = ("TensorRT {} on {}".format(*pair) for pair in (made, here))
        raise Nas3dError(f"{path} was built for {made_for}, and this is {found}: {advice}")
    if checksum(path) != record["checksum"]:
        raise Nas3dError(f"{path} is damaged: {advice}")
    return TensorRtRunner(path.read_bytes(), target)
