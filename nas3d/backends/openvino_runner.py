"""OpenVINO on a CPU, with its telemetry off."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

import numpy as np

from nas3d.backends.runner import Backend, Feeds, Runner, Target
from nas3d.errors import Nas3dError, NotInstalled


@cache
def _openvino() -> Any:
    # Importing it sends a usage event, unless this package is missing.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        import openvino
    except ImportError as error:
        raise NotInstalled(
            f"OpenVINO does not import: {error}", "pip install '.[openvino]'"
        ) from error
    return openvino


def _name(output: Any) -> str:
    """An output also takes the names, which are paths, of the nodes that are fused into it."""
    return min(output.names, key=lambda name: ("/" in name, len(name)))


class OpenVinoRunner(Runner):
    def __init__(self, model: bytes, target: Target) -> None:
        self.target, core = target, _openvino().Core()
        options = {"INFERENCE_NUM_THREADS": target.threads, "ENABLE_CPU_PINNING": False}
        try:
            compiled = core.compile_model(core.read_model(model), "CPU", options)
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[-1]
            raise Nas3dError(f"OpenVINO cannot run this graph: {cause}") from error
        self._request = compiled.create_infer_request()
        self._outputs = {_name(output): output for output in compiled.outputs}
        self.inputs = {x.any_name: self._request.get_tensor(x).data for x in compiled.inputs}

    def __call__(self, feeds: Feeds) -> dict[str, np.ndarray]:
        self.stage(feeds)
        found = self._request.infer()
        return {name: found[output] for name, output in self._outputs.items()}


BACKEND = Backend(
    name="openvino",
    precisions=("fp32", "int8"),
    integer_kernels=True,
    require=_openvino,
    versions=lambda: {"openvino": _openvino().__version__.partition("-")[0]},
    open=OpenVinoRunner,
)
