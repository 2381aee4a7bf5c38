"""The labelled scans of a data set, and what was left out."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from nas3d.artifacts.files import naturally

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class LeftOut(TypedDict):
    what: str
    reason: str


@dataclass(frozen=True)
class Entry:
    source: str
    patient: str
    label: str
    split: str = ""
    findings: dict[str, bool | None] = field(default_factory=dict, hash=False)
    """If there are several: whether the scan has each, where that is known."""
    facts: dict[str, str] = field(default_factory=dict, hash=False)


@dataclass
class Listing:
    entries: list[Entry] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)

    def leave_out(self, what: object, reason: object) -> None:
        self.left_out.append({"what": str(what), "reason": str(reason)})


def is_payload(path: Path) -> bool:
    """Whether a MetaImage or NRRD header beside `path` holds its voxels there."""
    return path.is_file() and any(
        path.suffix != header and path.with_suffix(header).exists() for header in (".mhd", ".nhdr")
    )


def children(folder: Path) -> list[Path]:
    paths = (path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    return sorted(paths, key=lambda path: naturally(path.name))
