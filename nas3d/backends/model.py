"""A bundle, loaded on a backend. Each product's model builds on this."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from nas3d.artifacts.bundle import MODEL, Bundle, TargetRecord
from nas3d.backends.registry import backend_named, local_target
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
        self.target = local_target(
            backend, latency["threads"] if threads is None else threads, latency["precision"]
        )
        self.size = tuple(self.manifest["preprocessing"]["size"])
        chosen = backend_named(self.target.backend)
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
