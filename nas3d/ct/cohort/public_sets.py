"""What the public COVID-19 CT sets need beyond class folders."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from pathlib import Path

from nas3d.ct.cohort.listing import Entry, Listing
from nas3d.errors import Nas3dError

_SPLIT_FILE = re.compile(
    r"(?:.*[_-])?(train|val|test)(?:ing|idation)?(?:[_-].*)?\.json", re.IGNORECASE
)


def class_folders(root: Path) -> Path:
    """MosMedData keeps them in studies/, beside its masks."""
    return root / "studies" if (root / "studies" / "CT-0").is_dir() else root


def as_published(root: Path, listing: Listing) -> Listing:
    """MosMedData's grades become two classes, and CovidNet3D's split files are obeyed."""
    grades = {entry.label for entry in listing.entries}
    if "CT-0" in grades and all(re.fullmatch(r"CT-[0-4]", grade) for grade in grades):
        listing.entries = [
            replace(entry, label="normal" if entry.label == "CT-0" else "covid")
            for entry in listing.entries
        ]
    files = {
        file: m[1].lower() for file in root.iterdir() if (m := _SPLIT_FILE.fullmatch(file.name))
    }
    if "train" not in files.values():
        return listing
    splits: dict[tuple[str, ...], str] = {}
    for file, given in sorted(files.items()):
        for key in _scans(file):
            if splits.setdefault(key, given) != given:
                raise Nas3dError(
                    f"{file} has {'/'.join(key)}, which another file puts in {splits[key]}"
                )
    names = set(map(str, files))
    result = Listing(left_out=[item for item in listing.left_out if item["what"] not in names])
    for entry in listing.entries:
        if split := next((splits[key] for key in _keys(entry) if key in splits), None):
            result.entries.append(replace(entry, split=split))
        else:
            result.leave_out(entry.source, "in no split file")
    return result


def _keys(entry: Entry) -> list[tuple[str, ...]]:
    """A scan's class, patient and folder; or its file alone, where each patient is one file."""
    path = Path(entry.source)
    return [path.parts[-3:], (path.name,)]


def _scans(file: Path) -> list[tuple[str, ...]]:
    try:
        return [
            key
            for label, patients in json.loads(file.read_bytes()).items()
            for patient, scans in patients.items()
            for scan, names in scans.items()
            for key in ((label, patient, scan), *((Path(n).name,) for n in names if ".nii" in n))
        ]
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        raise Nas3dError(f"{file} must nest class, patient, scan and a list of files") from error
