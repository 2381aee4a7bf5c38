"""Finds the scans in a folder that says nothing of how it is laid out, such as a PACS export."""

from __future__ import annotations

import itertools
import os
import warnings
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pydicom

from nas3d.artifacts.files import naturally, walk
from nas3d.artifacts.images import IMAGE_SUFFIXES
from nas3d.ct.scans.dicom_frames import looks_like_dicom
from nas3d.ct.scans.files import VOLUME_SUFFIXES, named_as_masks, read_scan
from nas3d.errors import Nas3dError

_TAGS = ["StudyInstanceUID", "PatientID", "AccessionNumber", "NumberOfFrames", "Rows"]
_OWN_RESULT = "cam.json"


class Found(NamedTuple):
    source: Path
    patient_id: str = ""
    accession: str = ""


def discover(root: Path) -> list[Found]:
    """DICOM studies, volume files, zips, and folders of slice pictures. Not masks."""
    studies, volumes, pictures = defaultdict(list), [], []
    for here, folders, names in walk(root):
        files = [here / name for name in names if not name.startswith(".")]
        if _OWN_RESULT in names and here != root:
            folders.clear()
        elif images := _dicom_images(here, files):
            for study, found in images:
                studies[study].append(found)
        else:
            whole = [f for f in files if f.name.lower().endswith((*VOLUME_SUFFIXES[:-2], ".zip"))]
            volumes += whole
            if not whole and sum(file.suffix.lower() in IMAGE_SUFFIXES for file in files) > 1:
                pictures.append(here)
    others = [*volumes, *pictures]
    masks = named_as_masks([*others, *(own[0].source for own in studies.values())], root)
    scans = [*_of_studies(list(studies.values())), *(Found(x) for x in others if x not in masks)]
    return sorted(scans, key=lambda found: naturally(str(found.source)))


def each_scan(source: str | Path) -> list[str | Path]:
    """`source` itself if it is one scan, or else the scans in that folder."""
    found = [each.source for each in discover(Path(source))] if Path(source).is_dir() else []
    beside_masks = len(list(itertools.islice(filter(_is_image, found), 2))) < 2
    return [source] if beside_masks else list(found)


def _is_image(source: Path) -> bool:
    try:
        return source.is_dir() or not read_scan(source).is_mask
    except Nas3dError:
        return True


def _dicom_images(folder: Path, files: list[Path]) -> list[tuple[str, Found]]:
    """The study in a folder, by its first image; or each study's, if a file is a whole volume."""
    found = []
    for file in filter(looks_like_dicom, files):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tags = pydicom.dcmread(file, specific_tags=_TAGS, force=True)
                study, patient, accession = (str(tags.get(name) or "") for name in _TAGS[:3])
                is_volume = int(tags.get("NumberOfFrames") or 1) > 1
        except Exception:  # pydicom raises all kinds; reading the scan will name the file
            continue
        if "Rows" in tags:
            found.append((f"{patient} {study}", Found(file, patient, accession)))
            if not is_volume:
                break
    if len({study for study, _ in found}) == 1:
        return [(found[0][0], found[0][1]._replace(source=folder))]
    return found


def _of_studies(studies: list[list[Found]]) -> list[Found]:
    """A study is the folder that holds all its series, unless that holds another study too."""
    holders = defaultdict(set)
    for number, parts in enumerate(studies):
        for part in parts:
            for place in (part.source, *part.source.parents):
                holders[place].add(number)
    scans = []
    for parts in studies:
        common = Path(os.path.commonpath([part.source for part in parts]))
        scans += [parts[0]._replace(source=common)] if len(holders[common]) == 1 else parts
    return list(dict.fromkeys(scans))
