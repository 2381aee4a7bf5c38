"""A bundle, loaded on a backend."""

from __future__ import annotations

from nas3d.artifacts.bundle import MODEL, Bundle
from nas3d.runtime.runner import OnnxRunner, local_target


class Model:
    def __init__(self, bundle: Bundle, backend: str | None, threads: int | None) -> None:
        self.bundle, self.manifest = bundle, bundle.manifest
        latency = self.manifest["latency"]
        self.target = local_target(
            backend or latency["backend"], latency["threads"] if threads is None else threads
        )
        self.size: tuple[int, ...] = tuple(self.manifest["preprocessing"]["size"])
        self._runner = OnnxRunner((bundle.folder / MODEL).read_bytes(), self.target)
