"""A bundle: one extracted network, which runs without torch and without its space's code."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, cast

import numpy as np

from nas3d.artifacts.files import (
    checksum,
    new_results,
    read_arrays,
    read_json,
    settle,
    write_atomically,
    write_json,
)
from nas3d.artifacts.seen import Seen
from nas3d.errors import Nas3dError

MANIFEST = "manifest.json"
MODEL = "model.onnx"
WEIGHTS = "weights.safetensors"
ARCH = "arch.json"
CHECK = "check.npz"
ENGINE, ENGINE_RECORD = "model.engine", "engine.json"
FILES = (MODEL, WEIGHTS, ARCH, CHECK, MANIFEST)
_SECTIONS = ("space", "preprocessing", "validation", "tolerances", "latency", "seen", "checksums")


class _Sized(TypedDict):
    size: list[int]


class Shape(_Sized, total=False):
    """What fixes a graph's inputs. A task may keep more of its preprocessing here."""

    max_disparity: int


class Tolerance(TypedDict):
    """At least `share` of an output's values must be within `limit`, and all must be finite."""

    share: float
    limit: float
    unit: str


class TargetRecord(TypedDict):
    backend: str
    device: str
    precision: str
    threads: int


class Conditions(TypedDict):
    """What decides a time, besides its target."""

    power_mode: str | None
    versions: dict[str, str]


class _Timed(TargetRecord, Conditions):
    size: list[int]
    budget_ms: float | None
    median_ms: float
    p95_ms: float
    runs: int
    measured: bool


class Latency(_Timed, total=False):
    predicted_ms: float
    over_budget: bool


class Frontier(TypedDict):
    """In the task's main metric, on the run's validation data."""

    subnets: list[list[float]]
    """The predicted milliseconds and the error of those that no faster one beats."""
    predicted_error: float
    """Of the bundle's own."""


class _Described(TypedDict):
    task: str
    nas3d: str
    space: dict[str, str]
    preprocessing: Shape
    macs: int
    params: int
    validation: dict[str, float]
    tolerances: dict[str, Tolerance]
    latency: Latency
    seen: Seen


class Manifest(_Described, total=False):
    """docs/formats.md describes the fields. A task may add its own."""

    unused: list[str]
    validated_on: str
    frontier: Frontier | None
    cpu_only: bool
    checksums: dict[str, str]


def write_bundle(
    folder: Path,
    manifest: Manifest,
    arch: Mapping[str, Any],
    files: Mapping[str, bytes],
    overwrite: bool,
) -> None:
    with new_results(folder, FILES, overwrite) as draft:
        for name, content in files.items():
            write_atomically(draft / name, content)
        write_json(draft / ARCH, {"space": manifest["space"], "arch": dict(arch)})
        checksums = {name: checksum(draft / name) for name in (*files, ARCH)}
        write_json(draft / MANIFEST, {**manifest, "checksums": checksums}, sealed=True)


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> Bundle:
        """The bundle, if every file in it is as it was written."""
        settle(folder)
        if not (folder / MANIFEST).is_file():
            raise Nas3dError(f"{folder} is not a bundle: it has no {MANIFEST}")
        fields = {"task": str, **dict.fromkeys(_SECTIONS, dict)}
        manifest = read_json(folder / MANIFEST, fields, sealed=True)
        for name in FILES[:-1]:
            file = folder / name
            if not file.is_file():
                raise Nas3dError(f"{file} is missing: copy or extract the bundle again")
            if checksum(file) != manifest["checksums"].get(name):
                raise Nas3dError(
                    f"{file} is damaged: its checksum does not match. Copy the bundle again"
                )
        return cls(folder, cast(Manifest, manifest))

    def check(self) -> dict[str, np.ndarray]:
        """Synthetic inputs, and the outputs that float32 PyTorch gave for them."""
        return read_arrays(self.folder / CHECK)

    def restate(self, latency: Latency) -> None:
        write_json(self.folder / MANIFEST, {**self.manifest, "latency": latency}, sealed=True)
