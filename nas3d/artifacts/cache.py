"""The user's cache: what took time to measure, and can be measured again."""

from __future__ import annotations

import hashlib
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path

from nas3d.artifacts.files import write_atomically

log = logging.getLogger("nas3d")


def cache_file(kind: str, setting: Mapping[str, object], suffix: str) -> Path:
    """Where the result for `setting`, which names all that decides it, is kept."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    key = hashlib.sha256(json.dumps(setting, sort_keys=True).encode()).hexdigest()[:16]
    return Path(os.environ.get("NAS3D_CACHE") or root / "nas3d", f"{kind}-{key}{suffix}")


def keep(path: Path, content: bytes) -> None:
    try:
        write_atomically(path, content)
    except OSError as error:
        log.warning("timings are not kept for next time (%s); set NAS3D_CACHE", error)
