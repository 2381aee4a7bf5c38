"""A bundle, loaded on a backend. Each product's model builds on this."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from nas3d.artifacts.bundle import MODEL, Bundle, Manifest, TargetRecord
from nas3d.backends.registry import (
    BACKENDS,
    CPU,
    backend_named,
    default_backend,
    local_target,
    unavailable_reason,
)
from nas3d.errors import Nas3dError


class Predicted(TypedDict):
    """What `predict_files` says. A product adds its own fields."""

    out: str
    count: int
    """Of frames or scans."""
    errors: list[str]
    """Why some of them have no prediction."""
    ran_on: TargetRecord


class Model:
    def __init__(
        self, bundle: Bundle, backend: str | None, threads: int | None, **options: Any
    ) -> None:
        self.bundle, self.manifest = bundle, bundle.manifest
        self.refuse(options)
        latency = self.manifest["latency"]
        if backend is None or backend.lower() == "auto":
            backend = _own_backend(self.manifest)
        self.target = local_target(
            backend, latency["threads"] if threads is None else threads, latency["precision"]
        )
        self.size = tuple(self.manifest["preprocessing"]["size"])
        chosen = backend_named(self.target.backend)
        if chosen.on_gpu:
            require_gpu_graph(bundle)
        if chosen.open_bundle:
            self.runner = chosen.open_bundle(bundle, self.target)
        else:
            self.runner = chosen.open((bundle.folder / MODEL).read_bytes(), self.target)

    def refuse(self, options: Mapping[str, object]) -> None:
        """Refuse those of another product's `options` that are given."""
        for name in (name for name in options if options[name] and options[name] is not True):
            raise Nas3dError(
                f"{self.bundle.folder} is a {self.manifest['task']} bundle, which takes no {name}"
            )

    def predict_files(
        self,
        sources: Sequence[str | Path],
        out: str | Path,
        overwrite: bool = False,
        **options: Any,
    ) -> Predicted:
        """Write the predictions for `sources` to `out`."""
        raise Nas3dError(f"{self.bundle.folder} is for a task that predicts no files")

    def evaluate(self, data: Path, **options: Any) -> Mapping[str, object]:
        """The task's metrics on `data`, and the `kind` of this result."""
        raise Nas3dError(f"{self.bundle.folder} is for a task that has no evaluation")


def _own_backend(manifest: Manifest) -> str | None:
    """The CPU backend that a bundle was made for, unless a GPU can run it."""
    own = next((b for b in BACKENDS if b.name == manifest["latency"]["backend"]), None)
    if own is None or own.on_gpu or not own.automatic:
        return None
    if not manifest.get("cpu_only") and default_backend().on_gpu:
        return None
    return CPU if unavailable_reason(own) else own.name


def require_gpu_graph(bundle: Bundle) -> None:
    if bundle.manifest.get("cpu_only"):
        raise Nas3dError(
            f"{bundle.folder} is in the INT8 of CPUs: extract it on this machine, with its "
            "--profile, or with --precision fp16"
        )
