"""Builds engines with TensorRT 8.5 to 11, or with TensorRT for RTX."""

from __future__ import annotations

import importlib
import re
from functools import cache
from pathlib import Path
from typing import Any

from nas3d.artifacts.cache import cache_file, keep
from nas3d.backends import hardware
from nas3d.backends.runner import Target
from nas3d.errors import Nas3dError, NotInstalled, Unavailable

OLDEST = (8, 5)
KEPT_IN_FLOAT32 = "float32/"  # starts the names of such nodes in an FP16 graph
_RTX = "tensorrt_rtx"


def tensorrt() -> Any:
    """The module, if its version is supported."""
    for name in ("tensorrt", _RTX):
        try:
            module = importlib.import_module(name)
        except (ImportError, OSError) as error:
            if isinstance(error, ModuleNotFoundError) and error.name == name:
                continue
            raise Unavailable(f"TensorRT is installed, but does not import: {error}") from error
        if name != _RTX and release(module.__version__) < OLDEST:
            raise Unavailable(f"TensorRT {module.__version__} is too old: nas3d supports 8.5 to 11")
        return module
    raise NotInstalled("TensorRT is not installed", install_command())


def install_command() -> str:
    jetson = hardware.jetson_linux()
    return "sh deploy/jetson_install.sh" if jetson else "pip install '.[tensorrt]'"


def version() -> str:
    trt = tensorrt()
    return f"RTX {trt.__version__}" if trt.__name__ == _RTX else trt.__version__


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


@cache
def logger(trt: Any) -> Any:
    """TensorRT wants one for the whole process."""
    return trt.Logger(trt.Logger.ERROR)


def build_plan(model: bytes, target: Target) -> bytes:
    """A plain TensorRT plan for the ONNX graph `model`. Its kernels' timings serve later builds."""
    trt = tensorrt()
    typed = trt.__name__ == _RTX or release(trt.__version__) >= (10,)
    flags = trt.NetworkDefinitionCreationFlag
    builder = trt.Builder(logger(trt))
    network = builder.create_network(
        1 << int(flags.STRONGLY_TYPED if typed else flags.EXPLICIT_BATCH)
    )
    parser = trt.OnnxParser(network, logger(trt))
    if not parser.parse(model):
        raise Nas3dError(f"TensorRT {version()} cannot read the graph: {parser.get_error(0)}")
    config = builder.create_builder_config()
    if not typed and target.precision != "fp32":
        _allow(trt, network, config, target.precision)

    timings = cache_file("timings", {"tensorrt": version(), "device": target.device}, ".bin")
    known = None if trt.__name__ == _RTX else _use_timings(config, timings)  # RTX times nothing
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise Nas3dError(f"TensorRT {version()} could not build an engine; its reason is above")
    if known is not None:
        keep(timings, bytes(known.serialize()))
    return bytes(plan)


def _use_timings(config: Any, path: Path) -> Any:
    for content in (path.read_bytes() if path.exists() else b"", b""):
        known = config.create_timing_cache(content)
        if known is not None and config.set_timing_cache(known, False):
            return known
    return None


def _allow(trt: Any, network: Any, config: Any, precision: str) -> None:
    """TensorRT 8 picks precisions itself, among those allowed, unless a layer states its own."""
    config.set_flag(getattr(trt.BuilderFlag, precision.upper()))
    config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.name.startswith(KEPT_IN_FLOAT32) and layer.get_output(0).dtype == trt.float32:
            layer.precision = trt.float32
            layer.set_output_type(0, trt.float32)
