"""Reads a scan from any supported source, and writes maps on its grid."""

from __future__ import annotations

import gzip
import math
import os
import zipfile
import zlib
from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import IO

import numpy as np
import SimpleITK as sitk

from nas3d.artifacts.files import naturally, visible_files
from nas3d.errors import Nas3dError
from nas3d.runtime.dicom import looks_like_dicom, read_dicom
from nas3d.runtime.images import IMAGE_SUFFIXES, decode
from nas3d.runtime.scan import Scan, check_size

VOLUME_SUFFIXES = (".nii.gz", ".nii", ".mha", ".mhd", ".nrrd", ".nhdr", ".tif", ".tiff")

sitk.ProcessObject.SetGlobalWarningDisplay(False)  # what matters is checked here, and noted


def read_scan(source: str | Path) -> Scan:
    """A DICOM folder, a folder of slice pictures, a volume file, or `file.npz#test/7`."""
    archive, marked, item = str(source).rpartition(".npz#")
    path = Path(source)
    if marked:
        scan = _read_medmnist(Path(f"{archive}.npz"), item)
    elif path.is_dir():
        scan = _read_folder(path)
    elif not path.exists():
        raise Nas3dError(f"{path} does not exist")
    elif looks_like_dicom(path):
        scan = read_dicom(path.parent, [path])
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


def _read_folder(folder: Path) -> Scan:
    files = visible_files(folder)
    if any(map(looks_like_dicom, files)):
        return read_dicom(folder, files)
    pictures = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    volumes = [file for file in files if file.name.lower().endswith(VOLUME_SUFFIXES[:-2])]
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
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.SetOutputPixelType(sitk.sitkFloat32)
    try:
        reader.ReadImageInformation()
        size = reader.GetSize()
        if len(size) != 3 or reader.GetNumberOfComponents() != 1:
            raise Nas3dError(f"{path} is not one 3D volume: its size is {size}")
        check_size(size, path)
        if path.name.lower().endswith((".nii", ".nii.gz")):
            _check_whole_nifti(path, reader)
        image = reader.Execute()
    except RuntimeError as error:
        raise Nas3dError(f"{path} cannot be read: {str(error).strip().splitlines()[-1]}") from error
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return Scan(sitk.GetArrayFromImage(image))
    axes = (np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()).T[::-1]
    return Scan(sitk.GetArrayFromImage(image), axes, np.array(image.GetOrigin()))


def _check_whole_nifti(path: Path, reader: sitk.ImageFileReader) -> None:
    """ITK fills what a cut file lacks with zeros, and does not raise."""
    bits, offset = (int(float(reader.GetMetaData(key))) for key in ("bitpix", "vox_offset"))
    needed = offset + math.prod(reader.GetSize()) * bits // 8
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        try:
            whole = file.seek(0, os.SEEK_END) >= needed
        except (EOFError, zlib.error, gzip.BadGzipFile):
            whole = False
    if not whole:
        raise Nas3dError(f"{path} is damaged or cut short")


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


def write_map(path: Path, values: np.ndarray, scan: Scan) -> None:
    """`values` on the grid of `scan`. Only geometry is copied, so it names no patient."""
    image = sitk.GetImageFromArray(values)
    if scan.axes_mm is not None and scan.origin_mm is not None:
        spacing = np.linalg.norm(scan.axes_mm, axis=1)
        image.SetSpacing(spacing[::-1].tolist())
        image.SetDirection((scan.axes_mm / spacing[:, None])[::-1].T.flatten().tolist())
        image.SetOrigin(scan.origin_mm.tolist())
    try:
        sitk.WriteImage(image, str(path))
    except RuntimeError as error:
        raise Nas3dError(f"{path} cannot be written: is the disk full?") from error
