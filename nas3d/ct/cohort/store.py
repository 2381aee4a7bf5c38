"""A cohort: checked scans, frozen splits and cached volumes. It names patients."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from nas3d.artifacts.files import read_json, settle, write_json
from nas3d.ct.cohort.labels import finding_classes, is_healthy, positive_class
from nas3d.ct.cohort.listing import LeftOut
from nas3d.ct.preprocessing import Preprocessing
from nas3d.ct.sheets import write_sheet
from nas3d.errors import Nas3dError

INDEX = "cohort.json"
VOLUMES = "volumes.f16"
ACCOUNTS = "accounts.csv"
UNLABELLED = "unlabelled"  # the split of a scan whose finding is not known
FILES = (VOLUMES, ACCOUNTS, INDEX)


class _Listed(TypedDict):
    source: str
    patient: str
    label: str
    split: str
    fold: int | None
    hash: str
    notes: list[str]


class Row(_Listed, total=False):
    """A scan. Format 1 lacks these fields."""

    survey: dict[str, Any]
    traits: dict[str, float]
    study: str
    findings: dict[str, bool | None]
    facts: dict[str, str]


@dataclass(frozen=True)
class Cohort:
    classes: list[str]
    positive: str | None
    scans: list[Row]
    left_out: list[LeftOut]
    preprocessing: Preprocessing
    shortcuts: dict[str, float | None]
    synthetic: bool
    given_window: list[float] | None = None
    checksums: list[int] = field(default_factory=list)
    """Of each cached volume."""
    findings: dict[str, dict[str, float | None]] = field(default_factory=dict)
    """If there are several, each one's `shortcuts`. The classes then say if a scan has any."""

    def targets(self) -> list[Cohort]:
        """The cohort itself, or for each finding, the cohort whose labels are that finding's."""
        return [self._of_finding(name) for name in self.findings] or [self]

    def _of_finding(self, name: str) -> Cohort:
        classes, scans = finding_classes(name), []
        for row in self.scans:
            mark = row["findings"][name]
            split = UNLABELLED if mark is None else row["split"]
            scans.append(row | {"label": classes[bool(mark)], "split": split})
        shortcuts = self.findings[name]
        return replace(
            self, classes=classes, positive=name, scans=scans, shortcuts=shortcuts, findings={}
        )

    @property
    def has_healthy_class(self) -> bool:
        """Whether the first class is the absence of what the others have."""
        return self.positive == self.classes[-1] or is_healthy(self.classes[0])

    def save(self, folder: Path, volumes: Iterable[np.ndarray]) -> None:
        """`volumes` are float16, one for each scan, at the preprocessing's `size`."""
        checksums = []
        with (folder / VOLUMES).open("wb") as file:
            for volume in volumes:
                file.write(content := volume.astype("<f2").tobytes())
                checksums.append(zlib.crc32(content))
            file.flush()
            os.fsync(file.fileno())
        used = [
            {"what": row["source"], "status": "used", "reason": "; ".join(row["notes"])}
            | {"patient": row["patient"], "label": row["label"]}
            | {"split": row["split"], "fold": row["fold"]}
            for row in self.scans
        ]
        write_sheet(
            folder / ACCOUNTS, [*used, *({**i, "status": "left out"} for i in self.left_out)]
        )
        write_json(folder / INDEX, asdict(replace(self, checksums=checksums)), sealed=True)

    @classmethod
    def load(cls, folder: Path) -> Cohort:
        settle(folder)
        content = read_json(folder / INDEX, {"classes": list, "preprocessing": dict}, sealed=True)
        content.setdefault("positive", positive_class(content["classes"]))
        content["preprocessing"] = Preprocessing.from_stored(content["preprocessing"])
        cohort = cls(**{f.name: content[f.name] for f in fields(cls) if f.name in content})
        if (folder / VOLUMES).stat().st_size != len(cohort.scans) * cohort._bytes:
            raise Nas3dError(f"{folder / VOLUMES} is damaged: it has the wrong length")
        return cohort

    @property
    def _bytes(self) -> int:
        return 2 * int(np.prod(self.preprocessing.size))

    def verify(self, folder: Path) -> None:
        for index in range(len(self.scans)):
            self.volumes(folder, [index])

    def volumes(self, folder: Path, indices: Sequence[int]) -> np.ndarray:
        """(N, D, H, W), read from disk each time, so memory does not grow with the cohort."""
        volumes = np.empty((len(indices), *self.preprocessing.size), "<f2")
        with (folder / VOLUMES).open("rb") as file:
            for volume, index in zip(volumes, indices, strict=True):
                file.seek(int(index) * self._bytes)
                file.readinto(volume.data)
                if self.checksums:
                    whole = zlib.crc32(volume.data) == self.checksums[index]
                else:  # format 1 has none, but a scan is never blank, and lies within its window
                    whole = 0 < volume.max() < 1.01
                if not whole:
                    raise Nas3dError(f"{folder / VOLUMES} is damaged: restore it, or make it again")
        return volumes


def read_cohort(folder: Path) -> Cohort:
    """As `Cohort.load`, but only once while its files stay as they are."""
    stamps = [(folder / name).stat() for name in (INDEX, VOLUMES)]
    return _remembered(folder.resolve(), *((stamp.st_mtime_ns, stamp.st_size) for stamp in stamps))


_remembered = lru_cache(16)(lambda folder, *_: Cohort.load(folder))
