"""A bundle, loaded on a backend."""

from __future__ import annotations

from nas3d.artifacts.bundle import MODEL, Bundle
from nas3d.runtime.backends import TENSORRT, local_target, open_runner
from nas3d.runtime.engine import open_engine


class Model:
    def __init__(self, bundle: Bundle, backend: str | None, threads: int | None) -> None:
        self.bundle, self.manifest = bundle, bundle.manifest
        latency = self.manifest["latency"]
        self.target = local_target(
            backend, latency["threads"] if threads is None else threads, latency["precision"]
        )
        self.size: tuple[int, ...] = tuple(self.manifest["preprocessing"]["size"])
        if self.target.backend == TENSORRT:
            self.runner = open_engine(bundle, self.target)
        else:
            self.runner = open_runner((bundle.folder / MODEL).read_bytes(), self.target)
