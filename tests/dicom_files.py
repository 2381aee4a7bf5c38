"""Writes DICOM files."""

import numpy as np
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.uid import (
    CTImageStorage,
    EnhancedCTImageStorage,
    ExplicitVRLittleEndian,
    RLELossless,
    generate_uid,
)


def write_slice(path, pixels, position, syntax=None, photometric="MONOCHROME2", **tags):
    file = Dataset()
    file.file_meta = FileMetaDataset()
    file.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    defaults = {
        "SOPClassUID": CTImageStorage,
        "SOPInstanceUID": generate_uid(entropy_srcs=[ascii(path)]),
        "SeriesInstanceUID": "1.2.3",
        "SeriesNumber": 2,
        "Modality": "CT",
        "PatientID": "SECRET-7",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "ImagePositionPatient": [round(float(x), 4) for x in position],
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [1, 1],
        "RescaleSlope": 1,
        "RescaleIntercept": -1024,
    }
    for name, value in (defaults | tags).items():
        setattr(file, name, value)
    if "PixelPaddingValue" in tags:
        file["PixelPaddingValue"].VR = "US"
    file.set_pixel_data(np.asarray(pixels, np.uint16), photometric, 16, generate_instance_uid=False)
    if syntax == RLELossless:
        file.compress(RLELossless)
    elif syntax:
        file.file_meta.TransferSyntaxUID = syntax
        file.PixelData = encapsulate([b"\xff\xd8not a picture\xff\xd9\x00"])
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)


def write_series(folder, heights, name="", volume=None, **options):
    for index, z in enumerate(heights):
        pixels = np.full((8, 8), 24 + 10 * z) if volume is None else volume[index]
        write_slice(folder / f"{name}{99 - index}", pixels, (0, 0, z), **options)
    return folder


def item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return [dataset]


def write_enhanced(path, frames):
    """Frames of 6 x 7 mm pixels. Each has its height `z`, and maybe a `slope` and a `stack`."""
    own = [
        item(
            PlanePositionSequence=item(ImagePositionPatient=[0, 0, frame["z"]]),
            FrameContentSequence=item(StackID=str(frame.get("stack", 1))),
            PixelValueTransformationSequence=item(
                RescaleSlope=frame.get("slope", 1),
                RescaleIntercept=-1000 + 10 * frame["z"] - 5 * frame.get("slope", 1),
            ),
        )[0]
        for frame in frames
    ]
    shared = item(
        PlaneOrientationSequence=item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0]),
        PixelMeasuresSequence=item(PixelSpacing=[6, 7]),
    )
    write_slice(
        path,
        np.full((len(frames), 8, 8), 5),
        (0, 0, 0),
        SOPClassUID=EnhancedCTImageStorage,
        SharedFunctionalGroupsSequence=shared,
        PerFrameFunctionalGroupsSequence=own,
    )
    return path
