"""TensorRT as a backend."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from nas3d.backends import tensorrt_builder
from nas3d.backends.engine import open_engine
from nas3d.backends.runner import PRECISIONS, Backend, Runner, Target
from nas3d.backends.tensorrt_runner import TensorRtRunner, require_cuda
from nas3d.errors import Nas3dError

_FIRST_RELEASE = {"GridSample": (8, 5), "LayerNormalization": (8, 6)}


def _require() -> None:
    tensorrt_builder.tensorrt()
    require_cuda()


def _open(model: bytes, target: Target) -> Runner:
    return TensorRtRunner(tensorrt_builder.build_plan(model, target), target)


def _require_operators(operators: Collection[str], versions: Mapping[str, str]) -> None:
    version = versions.get("tensorrt", "")
    for operator in operators if version[:1].isdigit() else ():  # RTX counts from 1 again
        if tensorrt_builder.release(version) < (first := _FIRST_RELEASE.get(operator, ())):
            raise Nas3dError(
                f"the graph needs {operator}, which came with TensorRT "
                f"{'.'.join(map(str, first))}, and the device has {version}"
            )


BACKEND = Backend(
    name="tensorrt",
    alias="trt",
    on_gpu=True,
    precisions=PRECISIONS,
    require=_require,
    versions=lambda: {"tensorrt": tensorrt_builder.version()},
    open=_open,
    open_bundle=open_engine,
    require_operators=_require_operators,
)
