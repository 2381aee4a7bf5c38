"""Reads a scan from any supported source."""

from __future__ import annotations

import itertools
import math
import os
import re
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import IO

import numpy as np

from nas3d.artifacts.files import naturally, plain_name, visible_files
from nas3d.artifacts.images import IMAGE_SUFFIXES, decode
from nas3d.ct.scans.dicom import read_dicom
from nas3d.ct.scans.dicom_frames import looks_like_dicom
from nas3d.ct.scans.itk import simple_itk
from nas3d.ct.scans.nifti import read_nifti
from nas3d.ct.scans.scan import Scan, check_size
from nas3d.errors import Nas3dError

VOLUME_SUFFIXES = (".nii.gz", ".nii", ".mha", ".mhd", ".nrrd", ".nhdr", ".tif", ".tiff")
_MASK_NAME = re.compile(
    r"(?<![a-z])(masks?|seg|segs|segmentations?|labels?|[gcp]tv|rois?)(?![a-z])"
)
_MOST_UNPACKED_BYTES, _MOST_ZIPPED_FILES = 1 << 33, 100_000


def read_scan(source: str | Path, series: Sequence[str] = ()) -> Scan:
    """A DICOM folder, slice pictures, a volume file, a zip of those, or `file.npz#test/7`.

    Of several DICOM series, the first that a word of `series` names is read.
    """
    archive, marked, item = str(source).rpartition(".npz#")
    path = Path(source)
    if marked:
        scan = _read_medmnist(Path(f"{archive}.npz"), item)
    elif path.is_dir():
        scan = _read_folder(path, series)
    elif not path.exists():
        raise Nas3dError(f"{path} does not exist")
    elif path.suffix.lower() == ".zip":
        scan = _read_zip(path, series)
    elif path.stem.upper() == "DICOMDIR":
        scan = _read_folder(path.parent, series)
    elif looks_like_dicom(path):
        scan = read_dicom(path.parent, [path], series)
    else:
        scan = _read_volume(path)
    low, high = scan.voxels.min(), scan.voxels.max()
    if not (np.isfinite(low) and np.isfinite(high)):
        raise Nas3dError(f"{source} holds NaN or infinite voxels")
    if low == high:
        raise Nas3dError(f"{source} is blank: every voxel is {low:g}")
    if scan.axes_mm is not None and scan.units != "HU":
        scan.notes.append(f"values run from {low:g} to {high:g}, so they are not HU")
    return scan


def scan_files(source: str | Path) -> list[Path]:
    """Every file that reading `source` may open."""
    archive, marked, _ = str(source).rpartition(".npz#")
    path = Path(f"{archive}.npz" if marked else source)
    if path.is_dir() or path.stem.upper() == "DICOMDIR":
        return visible_files(path if path.is_dir() else path.parent)
    if path.suffix.lower() in (".mhd", ".nhdr") and path.exists():
        named = re.findall(
            rb"(?mi)^(?:ElementDataFile *=|data ?file:) *(.+?)\s*$", path.read_bytes()
        )
        return [path, *filter(Path.is_file, (path.parent / os.fsdecode(name) for name in named))]
    return [path] if path.exists() else []


def named_as_masks(paths: Sequence[Path], folder: Path) -> list[Path]:
    """Those of `paths` in `folder` whose names say so, unless all do. They need not be read."""
    masks = [p for p in paths if _MASK_NAME.search(str(p.relative_to(folder)).casefold())]
    return masks if len(masks) < len(paths) else []


def _read_zip(path: Path, series: Sequence[str]) -> Scan:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with zipfile.ZipFile(path) as archive:
                members = archive.infolist()
                size = sum(member.file_size for member in members)
                if size > _MOST_UNPACKED_BYTES or len(members) > _MOST_ZIPPED_FILES:
                    raise Nas3dError(
                        f"{path} unpacks to more than a scan may ({_MOST_UNPACKED_BYTES >> 30} GB "
                        f"in {_MOST_ZIPPED_FILES:,} files)"
                    )
                archive.extractall(scratch)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise Nas3dError(f"{path} cannot be unpacked: {error}") from error
        try:
            return _read_folder(Path(scratch), series, in_zip=True)
        except Nas3dError as error:
            raise Nas3dError(str(error).replace(scratch, str(path))) from error


def _read_folder(folder: Path, series: Sequence[str], in_zip: bool = False) -> Scan:
    files = visible_files(folder)
    if any(map(looks_like_dicom, files)):
        return read_dicom(folder, files, series)
    if (
        len(zips := [file for file in files if file.suffix.lower() == ".zip"]) == 1
        and not in_zip
        and len(files) == 1
    ):
        return _read_zip(zips[0], series)
    pictures = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    volumes = [file for file in files if file.name.lower().endswith(VOLUME_SUFFIXES[:-2])]
    volumes = sorted(set(volumes) - set(named_as_masks(volumes, folder)))
    if len(volumes) > 1:
        volumes = (
            list(itertools.islice((v for v in volumes if not _read_volume(v).is_mask), 2))
            or volumes
        )
    pictures = sorted(set(pictures) - set(named_as_masks(pictures, folder)))
    if len(volumes) == 1:
        scan, used = _read_volume(volumes[0]), volumes
    elif volumes or len({file.parent for file in pictures}) > 1:
        raise Nas3dError(f"{folder} holds several scans: name one of them")
    elif pictures:
        suffix = Counter(file.suffix.lower() for file in pictures).most_common(1)[0][0]
        used = [file for file in pictures if file.suffix.lower() == suffix]
        scan = _read_pictures(sorted(used, key=lambda file: naturally(file.name)))
    else:
        raise Nas3dError(f"{folder} holds no DICOM files, slice pictures or volume")
    if rest := sorted(file.name for file in set(files) - set(used)):
        scan.notes.append(f"left out, not part of the scan: {', '.join(rest)}")
    return scan


def _read_pictures(files: list[Path]) -> Scan:
    shape = decode(files[0]).shape[:2]
    check_size((len(files), *shape), files[0].parent)
    voxels = np.empty((len(files), *shape), np.float32)
    for index, file in enumerate(files):
        plane = decode(file)
        if plane.shape[:2] != shape:
            raise Nas3dError(f"{file} is {plane.shape[:2]} pixels, but {files[0].name} is {shape}")
        voxels[index] = plane.mean(2) if plane.ndim == 3 else plane
    return Scan(voxels)


def _read_volume(path: Path) -> Scan:
    if not path.name.lower().endswith(VOLUME_SUFFIXES):
        raise Nas3dError(f"{path} is not a scan: name a folder, or {', '.join(VOLUME_SUFFIXES)}")
    if path.name.lower().endswith((".nii", ".nii.gz")):
        return read_nifti(path)
    sitk = simple_itk()
    reader = sitk.ImageFileReader()
    reader.SetOutputPixelType(sitk.sitkFloat32)
    try:
        with plain_name(path) as name:
            reader.SetFileName(name)
            reader.ReadImageInformation()
            size = reader.GetSize()
            if len(size) != 3 or reader.GetNumberOfComponents() != 1:
                raise Nas3dError(f"{path} is not one 3D volume: its size is {size}")
            check_size(size, path)
            image = reader.Execute()
    except RuntimeError as error:
        raise Nas3dError(f"{path} cannot be read: {str(error).strip().splitlines()[-1]}") from error
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return Scan(sitk.GetArrayFromImage(image))
    axes = (np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()).T[::-1]
    return Scan(sitk.GetArrayFromImage(image), axes, np.array(image.GetOrigin()))


def _read_medmnist(archive: Path, item: str) -> Scan:
    split, _, number = item.partition("/")
    try:
        stream, start, shape, kind = _open_array(archive, archive.stat().st_mtime_ns, split)
        if not number.isdigit() or int(number) >= shape[0]:
            raise Nas3dError(f"{archive} has {split}/0 to {split}/{shape[0] - 1}, not {item}")
        check_size(shape[1:], archive)
        length = math.prod(shape[1:]) * kind.itemsize
        stream.seek(start + int(number) * length)
        return Scan(np.frombuffer(stream.read(length), kind).reshape(shape[1:]).astype(np.float32))
    except (KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise Nas3dError(f"{archive} is not a MedMNIST 3D file with '{split}': {error}") from error


@lru_cache(maxsize=1)
def _open_array(
    archive: Path, _version: int, split: str
) -> tuple[IO[bytes], int, tuple[int, ...], np.dtype]:
    """Kept open, so that reading scans in order unpacks the archive once and holds one of them."""
    with zipfile.ZipFile(archive) as opened:
        stream = opened.open(f"{split}_images.npy")
    np.lib.format.read_magic(stream)
    shape, transposed, kind = np.lib.format.read_array_header_1_0(stream)
    if len(shape) != 4 or transposed or kind.kind not in "uif":
        raise ValueError(f"its images are {shape} {kind}")
    return stream, stream.tell(), shape, kind
