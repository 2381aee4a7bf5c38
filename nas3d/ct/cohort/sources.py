"""Which scans a data set has, and their labels: from a sheet, class folders or MedMNIST."""

from __future__ import annotations

import re
import zipfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from nas3d.artifacts.files import visible_files
from nas3d.artifacts.images import IMAGE_SUFFIXES
from nas3d.ct.cohort.label_sheet import Columns
from nas3d.ct.cohort.labels import class_key, commonest_spellings, missing_labels, name_key
from nas3d.ct.cohort.listing import SPLITS, Entry, Listing, children, is_payload
from nas3d.ct.cohort.public_sets import as_published, class_folders
from nas3d.ct.cohort.sheet_scans import from_sheet
from nas3d.ct.scans.dicom_frames import looks_like_dicom
from nas3d.ct.scans.files import VOLUME_SUFFIXES, named_as_masks
from nas3d.ct.sheets import WORKBOOK_SUFFIXES
from nas3d.errors import Nas3dError

_MOST_LABEL_BYTES = 1 << 22


def list_scans(data: Path, labels: Path | None = None, columns: Columns | None = None) -> Listing:
    """`data` is a folder of scans, a sheet with the scans beside it, or a MedMNIST file."""
    if not data.exists():
        raise Nas3dError(f"{data} does not exist")
    columns = columns or Columns()
    by_sheet = data.suffix.lower() != ".npz" and (data.is_file() or labels)
    if not by_sheet and replace(columns, label_map={}) != Columns():
        raise Nas3dError(f"columns are named, but {data} comes with no sheet: give it as labels")
    if data.suffix.lower() == ".npz":
        listing = _from_medmnist(data.resolve())
    elif data.is_file():
        listing = from_sheet(data, data.resolve().parent, columns)
    elif labels:
        listing = from_sheet(labels, data.resolve(), columns)
    else:
        listing = as_published(data.resolve(), _from_folders(class_folders(data.resolve())))
    spellings = {} if by_sheet else {class_key(old): new for old, new in columns.label_map.items()}
    listing.entries = [
        replace(e, label=spellings.get(class_key(e.label), e.label)) for e in listing.entries
    ]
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


def _from_folders(root: Path) -> Listing:
    """[SPLIT/]CLASS/PATIENT[/SCAN], where a patient may also be one volume file."""
    listing = Listing()
    folders = [path for path in children(root) if path.is_dir()]
    by_split = bool(folders) and all(path.name.casefold() in SPLITS for path in folders)
    groups = [(SPLITS[path.name.casefold()], path) for path in folders] if by_split else []
    for split, parent in [("", root), *groups]:
        for group in children(parent):
            if group.is_file():
                sheet = group.suffix.lower() in (".csv", ".tsv", *WORKBOOK_SUFFIXES)
                listing.leave_out(
                    group, "not given as labels" if sheet else "not in a class folder"
                )
            elif split or not by_split:
                for patient in children(group):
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
        if not is_payload(path):
            listing.leave_out(path, "not a volume, and not in a scan's folder")
        return []
    kinds = defaultdict(list)
    for child in children(path):
        kinds[child.is_dir()].append(child)
    files, folders = kinds[False], kinds[True]
    # Below a patient, a folder with DICOM anywhere in it is one study, of which one series serves.
    if any(map(looks_like_dicom, files if is_patient else visible_files(path))):
        return [path]
    volumes = [file for file in files if file.name.lower().endswith(VOLUME_SUFFIXES[:-2])]
    if not folders and not volumes and any(file.suffix.lower() in IMAGE_SUFFIXES for file in files):
        return [path]
    if not files and not folders:
        listing.leave_out(path, "empty")
    return [scan for child in files + folders for scan in _scans_in(child, listing)]
