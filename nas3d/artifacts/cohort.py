"""A cohort: checked scans, frozen splits and cached volumes. It names patients."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from nas3d.artifacts.files import read_json, settle, write_json
from nas3d.artifacts.sheets import write_sheet
from nas3d.errors import Nas3dError

INDEX = "cohort.json"
VOLUMES = "volumes.f16"
ACCOUNTS = "accounts.csv"
FILES = (VOLUMES, ACCOUNTS, INDEX)


@dataclass(frozen=True)
class Cohort:
    classes: list[str]
    scans: list[dict[str, Any]]
    """Each one's source, patient, label, split, fold, content hash, notes and audited facts."""
    left_out: list[dict[str, str]]
    preprocessing: dict[str, Any]
    shortcuts: dict[str, float | None]
    synthetic: bool

    def save(self, folder: Path, volumes: Iterable[np.ndarray]) -> None:
        """`volumes` are float16, one for each scan, at the preprocessing's `size`."""
        with (folder / VOLUMES).open("wb") as file:
            for volume in volumes:
                file.write(volume.astype("<f2").tobytes())
            file.flush()
            os.fsync(file.fileno())
        used = [
            {"what": row["source"], "status": "used", "reason": "; ".join(row["notes"])}
            | {name: row[name] for name in ("patient", "label", "split", "fold")}
            for row in self.scans
        ]
        write_sheet(folder / ACCOUNTS, used + [{**i, "status": "left out"} for i in self.left_out])
        write_json(folder / INDEX, asdict(self), sealed=True)

    @classmethod
    def load(cls, folder: Path) -> Cohort:
        settle(folder)
        content = read_json(folder / INDEX, {}, sealed=True)
        cohort = cls(**{field.name: content[field.name] for field in fields(cls)})
        if (folder / VOLUMES).stat().st_size != len(cohort.scans) * cohort._bytes:
            raise Nas3dError(f"{folder / VOLUMES} is damaged: it has the wrong length")
        return cohort

    @property
    def _bytes(self) -> int:
        return 2 * int(np.prod(self.preprocessing["size"]))

    def volumes(self, folder: Path, indices: Sequence[int]) -> np.ndarray:
        """(N, D, H, W), read from disk each time, so memory does not grow with the cohort."""
        volumes = np.empty((len(indices), *self.preprocessing["size"]), "<f2")
        with (folder / VOLUMES).open("rb") as file:
            for volume, index in zip(volumes, indices, strict=True):
                file.seek(int(index) * self._bytes)
                file.readinto(volume.data)
        return volumes
