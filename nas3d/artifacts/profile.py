"""A profile: timed probe subnets of one space on one device. Extraction caches one per user."""

from __future__ import annotations

import hashlib
import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

from nas3d.artifacts.files import read_json, write_json
from nas3d.errors import Nas3dError

log = logging.getLogger("nas3d")


class Probe(TypedDict):
    work: dict[str, float]
    median_ms: float


def cache_folder() -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("NAS3D_CACHE") or root / "nas3d")


def cached_probes(setting: dict[str, Any], measure: Callable[[], list[Probe]]) -> list[Probe]:
    """The probes stored for `setting`, which names all that decides a time; else new ones."""
    key = hashlib.sha256(json.dumps(setting, sort_keys=True).encode()).hexdigest()[:16]
    path = cache_folder() / f"profile-{key}.json"
    try:
        return read_json(path, {"probes": list}, sealed=True)["probes"]
    except (OSError, Nas3dError):
        probes = measure()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, setting | {"probes": probes}, sealed=True)
    except OSError as error:
        log.warning("the profile is not kept for next time (%s); set NAS3D_CACHE", error)
    return probes
