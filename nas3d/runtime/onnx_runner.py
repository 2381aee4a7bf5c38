"""Runs a graph with ONNX Runtime."""

from __future__ import annotations

import numpy as np
import onnxruntime

from nas3d.errors import Nas3dError
from nas3d.runtime.runner import Feeds, Runner, Target

PROVIDERS = {"onnxruntime-cpu": "CPUExecutionProvider", "onnxruntime-cuda": "CUDAExecutionProvider"}


def require_provider(backend: str, available: list[str]) -> None:
    if PROVIDERS[backend] not in available:
        raise Nas3dError(
            f"{backend} needs {PROVIDERS[backend]}, and ONNX Runtime has only "
            f"{', '.join(available)} here"
        )


class OnnxRunner(Runner):
    def __init__(self, model: bytes, target: Target) -> None:
        self.target = target
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = target.threads
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(model, options, [PROVIDERS[target.backend]])
        session.disable_fallback()
        require_provider(target.backend, session.get_providers())  # one that fails is dropped
        self._session, self._names = session, [output.name for output in session.get_outputs()]
        self.inputs = {x.name: np.zeros(x.shape, np.float32) for x in session.get_inputs()}
        self._outputs: list[np.ndarray] = []

    def launch(self, feeds: Feeds) -> None:
        self._outputs = self._session.run(self._names, {name: feeds[name] for name in self.inputs})

    def collect(self) -> dict[str, np.ndarray]:
        return dict(zip(self._names, self._outputs, strict=True))
