"""Neural architecture search for stereo and 3D vision. Importing it does not import torch."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from nas3d.errors import Nas3dError, needing_train_extra

if TYPE_CHECKING:
    from nas3d.datasets.cohorts import cohort
    from nas3d.explain.cam import cam
    from nas3d.extraction.extractor import extract
    from nas3d.extraction.probes import probes
    from nas3d.pipelines.adaptation import adapt
    from nas3d.pipelines.choices import choices
    from nas3d.pipelines.doctor import doctor
    from nas3d.pipelines.evaluation import evaluate
    from nas3d.pipelines.profiling import build, profile
    from nas3d.pipelines.search import search
    from nas3d.reports.page import report
    from nas3d.runtime.loading import load

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it when first imported

__version__ = "0.1.0"
__all__ = [
    "Nas3dError",
    "adapt",
    "build",
    "cam",
    "choices",
    "cohort",
    "doctor",
    "evaluate",
    "extract",
    "load",
    "probes",
    "profile",
    "report",
    "search",
]

_HOMES = {
    "adapt": "nas3d.pipelines.adaptation",
    "build": "nas3d.pipelines.profiling",
    "cam": "nas3d.explain.cam",
    "choices": "nas3d.pipelines.choices",
    "cohort": "nas3d.datasets.cohorts",
    "doctor": "nas3d.pipelines.doctor",
    "evaluate": "nas3d.pipelines.evaluation",
    "extract": "nas3d.extraction.extractor",
    "load": "nas3d.runtime.loading",
    "probes": "nas3d.extraction.probes",
    "profile": "nas3d.pipelines.profiling",
    "report": "nas3d.reports.page",
    "search": "nas3d.pipelines.search",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nas3d' has no attribute '{name}'")
    with needing_train_extra(name):
        return getattr(importlib.import_module(_HOMES[name]), name)
