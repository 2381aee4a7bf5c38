"""`nas3d.probes`: graphs for another device to time."""

from __future__ import annotations

from pathlib import Path
from typing import TypedDict

from nas3d.artifacts import profile
from nas3d.artifacts.files import array_bytes, checksum, new_results, write_atomically, write_json
from nas3d.artifacts.progress import progress
from nas3d.backends import trtexec
from nas3d.backends.registry import TENSORRT, precision_named
from nas3d.extraction.devices import probe_archs
from nas3d.extraction.exporter import Size, exporter_of
from nas3d.extraction.subnets import Subnets
from nas3d.products import SHIPPED_RUN
from nas3d.train.finished import TrainedRun


class ProbesResult(TypedDict):
    out: str
    probes: int
    size: list[int]
    precision: str


def probes(
    out: str | Path,
    *,
    run: str | Path | None = None,
    size: Size = None,
    max_disparity: int | None = None,
    precision: str = "fp32",
    backend: str = TENSORRT,
    space: str | None = None,
) -> ProbesResult:
    """Write a folder for `nas3d profile`, or for its own `trtexec.sh`, to time on a device.

    `backend` matters only to INT8, which is written for it.
    """
    precision = precision_named(precision)
    with new_results(Path(out), profile.PROBE_FILES, overwrite=None) as draft:
        trained = TrainedRun.open(SHIPPED_RUN if run is None else Path(run), space)
        shape = exporter_of(trained.task, trained.space).shape(size, max_disparity)
        subnets = Subnets(trained.task, trained.space, shape, precision, None, backend)
        archs, graphs = list(probe_archs(trained.space)), []
        (draft / profile.PROBE_GRAPHS).mkdir()
        with progress("exporting probes", len(archs)) as bar:
            for number, arch in enumerate(archs):
                path = draft / profile.PROBE_GRAPHS / f"{number:02}.onnx"
                write_atomically(path, subnets.probe(arch))
                graphs.append({"file": path.name, "checksum": checksum(path), "arch": arch})
                bar.update()
        write_atomically(draft / profile.PROBE_INPUTS, array_bytes(subnets.feeds))
        write_atomically(draft / profile.TRTEXEC_SCRIPT, trtexec.script(precision))
        index = {"space": trained.space.identity, "shape": shape, "precision": precision}
        write_json(draft / profile.PROBE_INDEX, index | {"graphs": graphs}, sealed=True)
    return {"out": str(out), "probes": len(graphs), "size": shape["size"], "precision": precision}
