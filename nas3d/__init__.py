"""Neural architecture search for stereo and 3D vision. Importing it does not import torch."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from nas3d.errors import Nas3dError, needing_extra

if TYPE_CHECKING:
    from nas3d.backends.doctor import doctor
    from nas3d.backends.profiling import build, profile
    from nas3d.ct.cam.explain import cam
    from nas3d.ct.cohort.build import cohort
    from nas3d.extraction.extractor import extract
    from nas3d.extraction.probes import probes
    from nas3d.pipelines.choices import choices
    from nas3d.pipelines.evaluation import evaluate
    from nas3d.pipelines.loading import load
    from nas3d.pipelines.search import search
    from nas3d.reports.page import report
    from nas3d.stereo.adapt import adapt

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it when first imported

__version__ = "0.2.0"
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
    "adapt": "nas3d.stereo.adapt",
    "build": "nas3d.backends.profiling",
    "cam": "nas3d.ct.cam.explain",
    "choices": "nas3d.pipelines.choices",
    "cohort": "nas3d.ct.cohort.build",
    "doctor": "nas3d.backends.doctor",
    "evaluate": "nas3d.pipelines.evaluation",
    "extract": "nas3d.extraction.extractor",
    "load": "nas3d.pipelines.loading",
    "probes": "nas3d.extraction.probes",
    "profile": "nas3d.backends.profiling",
    "report": "nas3d.reports.page",
    "search": "nas3d.pipelines.search",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nas3d' has no attribute '{name}'")
    with needing_extra(name):
        return getattr(importlib.import_module(_HOMES[name]), name)
