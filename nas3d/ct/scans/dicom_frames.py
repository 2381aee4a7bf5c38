"""The frames in a DICOM file, classic or multi-frame, each with its own geometry and rescale."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pydicom
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate, generate_frames
from pydicom.pixels import get_decoder, iter_pixels
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian, SecondaryCaptureImageStorage

from nas3d.ct.scans.itk import simple_itk
from nas3d.ct.scans.scan import AIR_HU, check_size
from nas3d.errors import Nas3dError

_TAGS = (
    "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "SeriesNumber", "SeriesDescription",
    "Modality", "PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate", "Manufacturer",
    "ManufacturerModelName", "InstitutionName", "ConvolutionKernel", "KVP", "ContrastBolusAgent",
    "ImageType", "FrameType", "AcquisitionNumber", "FrameAcquisitionNumber", "StackID",
    "TemporalPositionIndex",
)  # fmt: skip
_GROUPS = (
    "PlanePositionSequence", "PlaneOrientationSequence", "PixelMeasuresSequence",
    "PixelValueTransformationSequence", "FrameContentSequence", "CTImageFrameTypeSequence",
    "CTReconstructionSequence", "CTXRayDetailsSequence",
)  # fmt: skip
_PIXEL_TAGS = (
    "Rows", "Columns", "BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation",
    "SamplesPerPixel",
)  # fmt: skip
_NOT_SCANS = {"SEG": "a mask", "RTSTRUCT": "a mask", "RTDOSE": "a dose map"}
_GROUP_STARTS = (b"\x02\x00", b"\x08\x00")  # of a file that has no preamble


@dataclass(frozen=True, eq=False)
class Frame:
    path: Path
    index: int
    size: tuple[int, int]
    axes_mm: np.ndarray
    """A unit step along the frame's normal, and one step along its rows and its columns."""
    origin_mm: np.ndarray
    rescale: tuple[float, float]
    tags: dict[str, str]


def looks_like_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(132)
    bare = start[:2] in _GROUP_STARTS and start[3:4] == b"\0" and start[2] < 0x20
    suffix = path.suffix.lower()
    return suffix in (".dcm", ".ima") or start[128:] == b"DICM" or (bare and suffix != ".raw")


def read_frames(path: Path) -> list[Frame] | str:
    """The frames in a file, or why it holds none."""
    if not looks_like_dicom(path):
        return "not DICOM"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about values that break the standard harmlessly
            return _frames(path, pydicom.dcmread(path, stop_before_pixels=True, force=True))
    except Nas3dError:
        raise
    except Exception as error:  # pydicom raises all kinds on a damaged file
        raise Nas3dError(f"{path} is damaged: {' '.join(str(error).split())[:200]}") from error


def _frames(path: Path, header: Dataset) -> list[Frame] | str:
    kind = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID", "")
    if header.get("Modality") in _NOT_SCANS:
        return _NOT_SCANS[header.Modality]
    if not (header.get("Rows") and header.get("Columns")):
        if "CT Image" in getattr(kind, "name", ""):
            raise Nas3dError(f"{path} is damaged or cut short: it is a CT slice without an image")
        return "no readable image"
    if "LOCALIZER" in _text(header.get("ImageType")):
        return "localizer"
    if kind.startswith(SecondaryCaptureImageStorage) or header.get("SamplesPerPixel", 1) > 1:
        return "screen capture"
    size, count = (header.Rows, header.Columns), int(header.get("NumberOfFrames") or 1)
    check_size((count, *size), path)
    own = header.get("PerFrameFunctionalGroupsSequence") or []
    if count > 1 and len(own) != count:
        return "no position"
    shared = _groups(header.get("SharedFunctionalGroupsSequence") or [])
    frames = []
    for index in range(count):
        sources = [*_groups(own[index : index + 1]), *shared, header]
        position = _numbers(_first(sources, "ImagePositionPatient"), 3)
        cosines = _numbers(_first(sources, "ImageOrientationPatient"), 6)
        spacing = _numbers(_first(sources, "PixelSpacing"), 2)
        if position is None or cosines is None:
            return "no position"
        normal = np.cross(cosines[:3], cosines[3:])
        if spacing is None or spacing.min() <= 0 or np.linalg.norm(normal) < 0.5:
            return "no pixel size or orientation"
        axes = np.array(
            [normal / np.linalg.norm(normal), spacing[0] * cosines[3:], spacing[1] * cosines[:3]]
        )
        slope, intercept = (_first(sources, f"Rescale{part}") for part in ("Slope", "Intercept"))
        tags = {name: _text(_first(sources, name)) for name in _TAGS}
        rescale = float(slope or 1), float(intercept or 0)
        frames.append(Frame(path, index, size, axes, position, rescale, tags))
    return [f for f in frames if "LOCALIZER" not in f.tags["FrameType"]] or "localizer"


def _groups(items: Sequence[Dataset]) -> list[Dataset]:
    return [item.get(name)[0] for item in items for name in _GROUPS if item.get(name)]


def _first(sources: Sequence[Dataset], name: str) -> Any:
    return next(
        (value for source in sources if (value := source.get(name)) not in (None, "")), None
    )


def _numbers(values: Any, count: int) -> np.ndarray | None:
    numbers = np.array([] if values is None else values, float)
    return numbers if numbers.shape == (count,) and np.isfinite(numbers).all() else None


def _text(value: Any) -> str:
    parts = value if isinstance(value, pydicom.multival.MultiValue) else [value]
    return "" if value is None else " ".join(map(str, parts)).strip("\0 ")


def read_planes(frames: Sequence[Frame]) -> Iterator[tuple[Frame, np.ndarray]]:
    """The values of `frames`, which are all of one file, as float32."""
    path, wanted = frames[0].path, {frame.index: frame for frame in frames}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            file = pydicom.dcmread(path, force=True)
            if "TransferSyntaxUID" not in file.file_meta:
                implicit = file.original_encoding[0]
                syntax = ImplicitVRLittleEndian if implicit else ExplicitVRLittleEndian
                file.file_meta.TransferSyntaxUID = syntax
        except Exception as error:
            raise Nas3dError(f"{path} is damaged: {error}") from error
        try:
            stored = dict(enumerate(_stored_planes(file)))
            return ((f, _values(file, f, stored[index])) for index, f in wanted.items())
        except Exception as error:
            raise Nas3dError(
                f"{path} cannot be decoded: it is damaged or cut short, or there is no decoder for "
                f"its transfer syntax {file.file_meta.TransferSyntaxUID}. gdcmconv --raw, from "
                "GDCM, converts it"
            ) from error


def _stored_planes(file: Dataset) -> list[np.ndarray]:
    syntax, count = file.file_meta.TransferSyntaxUID, int(file.get("NumberOfFrames") or 1)
    if get_decoder(syntax).is_native or "RLE" in syntax.name:
        planes = list(iter_pixels(file, raw=True))
    else:
        packed = generate_frames(file.PixelData, number_of_frames=count)
        planes = [_decoded_by_gdcm(file, frame) for frame in packed]
    if len(planes) < count or planes[0].shape != (file.Rows, file.Columns):
        raise ValueError("the frames are not as the header says")
    return planes


def _decoded_by_gdcm(file: Dataset, packed: bytes) -> np.ndarray:
    """pydicom has no JPEG decoders of its own. SimpleITK gets pixels alone, so it changes none."""
    sitk = simple_itk()
    bare = Dataset()
    bare.file_meta = FileMetaDataset()
    bare.file_meta.TransferSyntaxUID = file.file_meta.TransferSyntaxUID
    bare.SOPClassUID, bare.SOPInstanceUID = SecondaryCaptureImageStorage, "1"
    for name in _PIXEL_TAGS:
        bare.add(file[name])
    bare.PhotometricInterpretation, bare.PixelData = "MONOCHROME2", encapsulate([packed])
    with tempfile.TemporaryDirectory() as scratch:
        bare.save_as(name := f"{scratch}/frame.dcm", enforce_file_format=True)
        return sitk.GetArrayFromImage(sitk.ReadImage(name, imageIO="GDCMImageIO"))[0]


def _values(file: Dataset, frame: Frame, stored: np.ndarray) -> np.ndarray:
    slope, intercept = frame.rescale
    values = (stored * slope + intercept).astype(np.float32)
    if (padding := file.get("PixelPaddingValue")) is None or frame.tags["Modality"] != "CT":
        return values
    limit = file.get("PixelPaddingRangeLimit")
    ends = [padding, padding if limit is None else limit]
    ends = [int.from_bytes(end, "little") if isinstance(end, bytes) else end for end in ends]
    low, high = np.sort(np.array(ends).astype(stored.dtype))  # which also mends a wrong sign
    padded = (stored >= low) & (stored <= high) & (values > AIR_HU)
    if padded.any() and values[~padded].max(initial=AIR_HU) > values[padded].min():
        # Tissue has this value too, so only what touches the border is padding.
        regions = cv2.connectedComponents(np.pad(padded, 1, constant_values=1).view(np.uint8))[1]
        padded = regions[1:-1, 1:-1] == regions[0, 0]
    values[padded] = AIR_HU
    return values
