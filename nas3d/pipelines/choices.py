"""`nas3d.choices`: a search space, in nni's format."""

from __future__ import annotations

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from nas3d.artifacts.files import check_file, write_atomically
from nas3d.artifacts.run import RECORD
from nas3d.extraction.tuners import NniChoice, nni_search_space
from nas3d.train.config import fresh_space, load_config
from nas3d.train.device import pick_device
from nas3d.train.finished import TrainedRun


def choices(
    source: str | Path, out: Path | None = None, overwrite: bool = False, /, **overrides: Any
) -> dict[str, NniChoice]:
    """Those of a run's space, or of a config's with `overrides`. They are also written to `out`."""
    if Path(source, RECORD).exists():
        space = TrainedRun.open(Path(source)).space
    else:
        config, task = load_config(source, overrides)
        with tempfile.TemporaryDirectory() as scratch:
            if task.space_needs_data:
                task.prepare(Path(scratch), config.minutes, pick_device(config))
                task = replace(task, folder=Path(scratch))
            space = fresh_space(config, task)
    if out is not None:
        check_file(Path(out), overwrite, [Path(source)])
        write_atomically(Path(out), json.dumps(nni_search_space(space), indent=1).encode())
    return nni_search_space(space)
