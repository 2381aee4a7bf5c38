"""Neural architecture search for stereo and 3D vision. Importing it does not import torch."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from nas3d.errors import Nas3dError

if TYPE_CHECKING:
    from nas3d.extraction.extractor import extract
    from nas3d.runtime.stereo import load
    from nas3d.tasks.stereo_evaluation import evaluate
    from nas3d.train.search import search

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it when first imported

__version__ = "0.1.0"
__all__ = ["Nas3dError", "evaluate", "extract", "load", "search"]

_HOMES = {
    "evaluate": "nas3d.tasks.stereo_evaluation",
    "extract": "nas3d.extraction.extractor",
    "load": "nas3d.runtime.stereo",
    "search": "nas3d.train.search",
}
_TRAIN_EXTRA = {
    "torch",
    "onnx",
    "safetensors",
    "scipy",
    "skimage",
    "tensorboard",
    "filelock",
    "tqdm",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nas3d' has no attribute '{name}'")
    try:
        return getattr(importlib.import_module(_HOMES[name]), name)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _TRAIN_EXTRA:
            raise
        raise Nas3dError(
            f"{name} needs {error.name}. In a clone of nas3d, run: pip install '.[train]'"
        ) from error
