"""Which scans a data set has, and their labels: from a sheet, class folders or MedMNIST."""

from __future__ import annotations

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from nas3d.artifacts.files import naturally, visible_files
from nas3d.artifacts.images import IMAGE_SUFFIXES
from nas3d.ct.cohort.labels import class_key, commonest_spellings, missing_labels, name_key
from nas3d.ct.cohort.listing import Entry, Listing
from nas3d.ct.cohort.public_sets import as_published, class_folders
from nas3d.ct.scans.dicom_frames import looks_like_dicom
from nas3d.ct.scans.files import VOLUME_SUFFIXES, named_as_masks
from nas3d.ct.sheets import WORKBOOK_SUFFIXES, readings
from nas3d.errors import Nas3dError

_COLUMNS = {
    "patient": ("patient", "patientid", "subject", "subjectid", "pid"),
    "path": ("path", "scan", "scanpath", "file", "filename", "filepath", "folder"),
    "label": ("label", "class", "diagnosis"),
    "split": ("split", "set", "subset"),
}
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_HEADER_ROWS = 20
_MOST_LABEL_BYTES = 1 << 22


def list_scans(data: Path, labels: Path | None = None) -> Listing:
    """`data` is a folder of scans, a sheet with the scans beside it, or a MedMNIST file."""
    if not data.exists():
        raise Nas3dError(f"{data} does not exist")
    if data.suffix.lower() == ".npz":
        listing = _from_medmnist(data.resolve())
    elif data.is_file():
        listing = _from_sheet(data, data.resolve().parent)
    elif labels:
        listing = _from_sheet(labels, data.resolve())
    else:
        listing = as_published(data.resolve(), _from_folders(class_folders(data.resolve())))
    missing = missing_labels({entry.label for entry in listing.entries})
    for entry in (entry for entry in listing.entries if entry.label in missing):
        listing.leave_out(entry.source, f"no label: '{entry.label}'")
    listing.entries = [entry for entry in listing.entries if entry.label not in missing]
    if not listing.entries:
        first = " ({what}: {reason})".format(**listing.left_out[0]) if listing.left_out else ""
        raise Nas3dError(
            f"{data} holds no labelled scans{first}. Expected CLASS/PATIENT/SCAN folders, or a "
            "sheet of labels with the columns patient, path and label"
        )
    patients, labels_given = zip(*((e.patient, e.label) for e in listing.entries), strict=True)
    spelt = zip(
        listing.entries,
        commonest_spellings(patients, list(map(name_key, patients))),
        commonest_spellings(labels_given, list(map(class_key, labels_given))),
        strict=True,
    )
    listing.entries = [replace(e, patient=patient, label=label) for e, patient, label in spelt]
    return listing


def _from_medmnist(archive: Path) -> Listing:
    try:
        with np.load(archive, allow_pickle=False) as arrays:
            sizes = [m.file_size for m in arrays.zip.infolist() if "_labels" in m.filename]
            if sum(sizes) > _MOST_LABEL_BYTES:
                raise Nas3dError(f"{archive} unpacks to over {_MOST_LABEL_BYTES:,} bytes of labels")
            labels = {split: arrays[f"{split}_labels"] for split in ("train", "val", "test")}
    except (KeyError, ValueError, EOFError, TypeError, MemoryError, zipfile.BadZipFile) as error:
        raise Nas3dError(f"{archive} is not a MedMNIST file: {error}") from error
    return Listing(
        [
            Entry(f"{archive}#{split}/{index}", f"{split}/{index}", str(label), split)
            for split, column in labels.items()
            for index, label in enumerate(column.ravel())
        ]
    )


def _from_sheet(sheet: Path, root: Path) -> Listing:
    listing, named = Listing(), {sheet.resolve()}
    rows = list(_rows(sheet))
    missing = missing_labels({cells["label"] for _, cells in rows})
    for number, cells in rows:
        where, path = f"{sheet.name} row {number}", cells["path"].replace("\\", "/")
        places = [(folder / path).resolve() for folder in (root, sheet.resolve().parent)]
        source = next((place for place in places if place.exists()), places[0])
        split = cells.get("split", "")
        if split and split.casefold() not in _SPLITS:
            raise Nas3dError(f"{sheet} row {number}: split '{split}' is not train, val or test")
        if not path or not cells["patient"]:
            listing.leave_out(where, f"no {'patient' if path else 'path'}")
        elif cells["label"] in missing:
            listing.leave_out(source, f"no label in {where}")
        else:
            split = _SPLITS.get(split.casefold(), "")
            listing.entries.append(Entry(str(source), cells["patient"], cells["label"], split))
        if path:
            named.add(source)
    for stray in _unnamed(root, named, {parent for item in named for parent in item.parents}):
        listing.leave_out(stray, f"no row of {sheet.name} names it")
    return listing


def _rows(sheet: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """The numbered rows below the header, which may have a title above it."""
    for table in readings(sheet):
        for top, header in enumerate(table[:_HEADER_ROWS]):
            names = [re.sub(r"[\W_]", "", cell.casefold()) for cell in header]
            places = {
                column: next(
                    [i for i, name in enumerate(names) if name == alias] for alias in found
                )
                for column, aliases in _COLUMNS.items()
                if (found := [alias for alias in aliases if alias in names])
            }
            if not {"patient", "path", "label"} <= set(places):
                continue
            if twice := [column for column in places if len(places[column]) > 1]:
                raise Nas3dError(f"{sheet} has two columns named {twice[0]}")
            for number, row in enumerate(table[top + 1 :], start=top + 2):
                if any(row[len(header) :]):
                    raise Nas3dError(f"{sheet} row {number} has more cells than the header")
                if any(row) and row != header:
                    padded = row + [""] * len(header)
                    yield number, {column: padded[place[0]] for column, place in places.items()}
            return
    raise Nas3dError(f"{sheet} has no header row with the columns patient, path and label")


def _unnamed(folder: Path, named: set[Path], above: set[Path]) -> Iterator[Path]:
    for path in _children(folder):
        if path.resolve() in above:
            yield from _unnamed(path, named, above)
        elif path.resolve() not in named and not _is_payload(path):
            yield path


def _is_payload(path: Path) -> bool:
    """Whether a MetaImage or NRRD header beside `path` holds its voxels there."""
    return path.is_file() and any(
        path.suffix != header and path.with_suffix(header).exists() for header in (".mhd", ".nhdr")
    )


def _children(folder: Path) -> list[Path]:
    paths = (path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    return sorted(paths, key=lambda path: naturally(path.name))


def _from_folders(root: Path) -> Listing:
    """[SPLIT/]CLASS/PATIENT[/SCAN], where a patient may also be one volume file."""
    listing = Listing()
    folders = [path for path in _children(root) if path.is_dir()]
    by_split = bool(folders) and all(path.name.casefold() in _SPLITS for path in folders)
    groups = [(_SPLITS[path.name.casefold()], path) for path in folders] if by_split else []
    for split, parent in [("", root), *groups]:
        for group in _children(parent):
            if group.is_file():
                sheet = group.suffix.lower() in (".csv", ".tsv", *WORKBOOK_SUFFIXES)
                listing.leave_out(
                    group, "not given as labels" if sheet else "not in a class folder"
                )
            elif split or not by_split:
                for patient in _children(group):
                    name = (
                        re.sub(r"(\.nii)?\.\w+$", "", patient.name)
                        if patient.is_file()
                        else patient.name
                    )
                    scans = _scans_in(patient, listing, is_patient=True)
                    masks = named_as_masks(scans, patient)
                    for scan in scans:
                        if scan in masks:
                            listing.leave_out(scan, "a mask, by its name")
                        else:
                            listing.entries.append(Entry(str(scan), name, group.name, split))
    return listing


def _scans_in(path: Path, listing: Listing, is_patient: bool = False) -> list[Path]:
    if path.is_file():
        if path.name.lower().endswith((*VOLUME_SUFFIXES, ".zip")) or looks_like_dicom(path):
            return [path]
        if not _is_payload(path):
            listing.leave_out(path, "not a volume, and not in a scan's folder")
        return []
    children = defaultdict(list)
    for child in _children(path):
        children[child.is_dir()].append(child)
    files, folders = children[False], children[True]
    # Below a patient, a folder with DICOM anywhere in it is one study, of which one series serves.
    if any(map(looks_like_dicom, files if is_patient else visible_files(path))):
        return [path]
    volumes = [file for file in files if file.name.lower().endswith(VOLUME_SUFFIXES[:-2])]
    if not folders and not volumes and any(file.suffix.lower() in IMAGE_SUFFIXES for file in files):
        return [path]
    if not files and not folders:
        listing.leave_out(path, "empty")
    return [scan for child in files + folders for scan in _scans_in(child, listing)]
