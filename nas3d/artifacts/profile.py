"""A profile, which holds some subnets' times on one device, and the probes that make one."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypedDict

from nas3d.artifacts.bundle import Conditions, Shape, TargetRecord
from nas3d.artifacts.files import checksum, json_bytes, read_json
from nas3d.errors import Nas3dError

PROBE_INDEX = "probes.json"
PROBE_GRAPHS = "graphs"
PROBE_INPUTS = "inputs.npz"
TRTEXEC_SCRIPT = "trtexec.sh"
PROBE_FILES = (PROBE_GRAPHS, PROBE_INPUTS, TRTEXEC_SCRIPT, PROBE_INDEX)


class Probe(TypedDict):
    arch: dict[str, int | float | str]
    median_ms: float
    p95_ms: float


@dataclass(frozen=True)
class Profile:
    space: dict[str, str]
    shape: Shape
    target: TargetRecord
    conditions: Conditions
    probes: list[Probe]

    def to_bytes(self) -> bytes:
        return json_bytes(asdict(self), sealed=True)

    @classmethod
    def load(cls, path: Path) -> Profile:
        fields = dict.fromkeys(("space", "shape", "target", "conditions"), dict) | {"probes": list}
        content = read_json(path, fields, sealed=True)
        return cls(*(content[name] for name in fields))


def read_probes(folder: Path) -> dict[str, Any]:
    """The `space`, `shape`, `precision` and `graphs` of a folder of probes that is whole."""
    fields = {"space": dict, "shape": dict, "precision": str, "graphs": list}
    index = read_json(folder / PROBE_INDEX, fields, sealed=True)
    for graph in index["graphs"]:
        if checksum(path := folder / PROBE_GRAPHS / graph["file"]) != graph["checksum"]:
            raise Nas3dError(f"{path} is damaged: its checksum does not match. Copy it again")
    return index
