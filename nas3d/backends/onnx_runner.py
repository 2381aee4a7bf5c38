"""ONNX Runtime. It is imported only when asked for: that aborts on some Jetsons."""

from __future__ import annotations

from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from nas3d.backends import hardware
from nas3d.backends.runner import Backend, Feeds, Runner, Target
from nas3d.errors import Nas3dError, NotInstalled, Unavailable

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_INSTALL_CUDA = "pip uninstall -y onnxruntime && pip install 'onnxruntime-gpu[cuda,cudnn]'"
_TYPES = {"tensor(float)": np.float32, "tensor(uint8)": np.uint8}


def _onnxruntime() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        kind = NotInstalled if error.name == "onnxruntime" else Unavailable
        raise kind(f"ONNX Runtime does not import: {error}", "pip install onnxruntime") from error
    return onnxruntime


class OnnxRunner(Runner):
    def __init__(self, model: bytes, target: Target, provider: str = _CPU) -> None:
        self.target, onnxruntime = target, _onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = target.threads
        options.log_severity_level = 3
        session = onnxruntime.InferenceSession(model, options, [provider], enable_fallback=False)
        session.disable_fallback()
        if provider not in session.get_providers():  # one that fails to start is dropped
            raise Nas3dError(f"ONNX Runtime could not start its {provider}")
        self._session, self._names = session, [output.name for output in session.get_outputs()]
        self.inputs = {x.name: np.zeros(x.shape, _TYPES[x.type]) for x in session.get_inputs()}

    def __call__(self, feeds: Feeds) -> dict[str, np.ndarray]:
        outputs = self._session.run(self._names, {name: feeds[name] for name in self.inputs})
        return dict(zip(self._names, outputs, strict=True))


def _require_cuda() -> None:
    if hardware.jetson_linux():
        raise NotInstalled("on a Jetson, nas3d uses TensorRT and not ONNX Runtime's CUDA")
    if _CUDA not in _onnxruntime().get_available_providers():
        raise NotInstalled(f"this ONNX Runtime has no {_CUDA}", _INSTALL_CUDA)
    _try_cuda()


@cache
def _try_cuda() -> None:
    """The provider is listed even where CUDA's libraries are missing, so run something."""
    from onnxruntime.datasets import get_example

    try:
        getattr(_onnxruntime(), "preload_dlls", lambda: None)()
        model = Path(get_example("sigmoid.onnx")).read_bytes()
        runner = OnnxRunner(model, Target(CUDA.name, "", "fp32", 1), _CUDA)
        runner(runner.inputs)
    except Exception as error:  # its errors share no other base
        cause = f"onnxruntime-gpu cannot run on the GPU: {' '.join(str(error).split())}"
        raise Unavailable(cause, _INSTALL_CUDA) from error


def _versions() -> dict[str, str]:
    return {"onnxruntime": _onnxruntime().__version__}


CPU = Backend(
    name="onnxruntime-cpu",
    alias="cpu",
    precisions=("fp32", "int8"),
    integer_kernels=True,
    require=_onnxruntime,
    versions=_versions,
    open=OnnxRunner,
)
CUDA = Backend(
    name="onnxruntime-cuda",
    alias="cuda",
    on_gpu=True,
    precisions=("fp32", "fp16"),
    require=_require_cuda,
    versions=_versions,
    open=partial(OnnxRunner, provider=_CUDA),
)
