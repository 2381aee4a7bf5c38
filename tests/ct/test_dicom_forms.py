"""Every form of a study gives the volume of its plain folder."""

import locale
import os
import shutil
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from conftest import write_volume
from dicom_files import write_enhanced, write_series

from nas3d import Nas3dError
from nas3d.ct.scans.files import read_scan
from nas3d.ct.scans.nifti import write_nifti


def column(source, series=()):
    return read_scan(source, series).voxels[:, 0, 0].tolist()


def values(heights):
    return [-1000 + 10 * z for z in heights]


@pytest.mark.parametrize(
    "acquisitions",
    [
        [range(18), range(17, 32)],
        [range(16, 32), range(16)],
        [range(12), range(10, 22), range(21, 32)],
        [[z] for z in range(32)],
        [range(8), range(24, 32), range(8, 24)],
    ],
)
def test_acquisitions_that_continue_each_other_are_joined(tmp_path, acquisitions):
    for number, heights in enumerate(acquisitions, start=2):
        write_series(tmp_path, heights, f"a{number}-", AcquisitionNumber=number)
    assert column(tmp_path) == values(range(32))


@pytest.mark.parametrize("second", [range(0, 20, 2), range(1, 21, 2), range(6, 26, 2)])
def test_acquisitions_of_the_same_body_are_never_joined(tmp_path, second):
    write_series(tmp_path, range(0, 22, 2), "a", AcquisitionNumber=1)
    write_series(tmp_path, second, "b", AcquisitionNumber=2)
    assert column(tmp_path) == values(range(0, 22, 2))


def test_a_series_that_goes_on_at_another_pixel_size_is_not_read_by_half(tmp_path):
    write_series(tmp_path, range(10), "a")
    write_series(tmp_path, range(10, 18), "b", PixelSpacing=[2, 2])
    with pytest.raises(Nas3dError, match="goes on with another pixel size"):
        read_scan(tmp_path)


@pytest.mark.parametrize(
    "frames",
    [
        [{"z": z} for z in (0, 8, 16, 24, 32)],
        [{"z": z} for z in (0, 8, 24, 32)],
        [{"z": z} for z in (16, 0, 32, 8, 24)],
        [{"z": z, "slope": 1 + z // 16} for z in (0, 8, 16, 24, 32)],
        [{"z": z, "stack": 1} for z in (0, 8, 16, 24, 32)]
        + [{"z": z, "stack": 2} for z in (4, 12)],
        [{"z": z, "stack": 1 + (z > 16)} for z in (0, 8, 16, 24, 32)],
    ],
)
def test_a_multi_frame_file_is_read_frame_by_frame(tmp_path, frames):
    scan = read_scan(write_enhanced(tmp_path / "ct.dcm", frames))
    assert scan.voxels[:, 0, 0].tolist() == values(range(0, 40, 8))
    assert scan.spacing.tolist() == [8, 6, 7]
    assert any("resampled" in note for note in scan.notes) == (len(frames) == 4)


def test_a_multi_frame_file_with_a_large_gap_is_refused(tmp_path):
    with pytest.raises(Nas3dError, match="lacks slices"):
        read_scan(write_enhanced(tmp_path / "ct.dcm", [{"z": z} for z in (0, 1, 2, 90)]))


def test_positions_decide_whatever_the_header_says_of_spacing(tmp_path):
    write_series(tmp_path, range(0, 8, 2), SpacingBetweenSlices=0, SliceThickness=0)
    assert read_scan(tmp_path).spacing.tolist() == [2, 1, 1]


def test_monochrome1_changes_only_how_a_scan_is_shown(tmp_path):
    assert column(write_series(tmp_path, range(3), photometric="MONOCHROME1")) == values(range(3))


@pytest.mark.parametrize("padding", [4095, 1024])
def test_padding_is_air_and_tissue_of_its_value_is_not(tmp_path, padding):
    pixels = np.pad([[24, 24, 24], [24, 1024, 1500], [24, 24, 24]], 2, constant_values=padding)
    write_series(tmp_path, range(2), volume=[pixels] * 2, PixelPaddingValue=padding)
    assert read_scan(tmp_path).voxels[0, 3].tolist() == [-1000, -1000, -1000, 0, 476, -1000, -1000]


@pytest.mark.parametrize(
    "tags",
    [
        {"ImageType": ["DERIVED", "SECONDARY", "AXIAL", "MIP"]},
        {"SeriesDescription": "Lung MIP 10mm"},
        {"ImageType": ["DERIVED", "PRIMARY", "REFORMATTED"]},
    ],
)
def test_the_original_series_beats_a_longer_derived_one(tmp_path, tags):
    write_series(tmp_path, range(0, 12, 2), "a")
    write_series(tmp_path, range(12), "b", SeriesInstanceUID="1.2.4", **tags)
    assert column(tmp_path) == values(range(0, 12, 2))


def test_a_dicomdir_a_zip_and_bare_files_are_the_plain_folder(tmp_path):
    study = write_series(tmp_path / "study/DICOM", range(4)).parent
    (study / "DICOMDIR").write_bytes(b"\0" * 128 + b"DICM")
    (tmp_path / "bare").mkdir()
    for file in (study / "DICOM").iterdir():
        bare = pydicom.Dataset(pydicom.dcmread(file))
        bare.save_as(tmp_path / "bare" / file.name, implicit_vr=True, little_endian=True)
    for source in (study / "DICOMDIR", shutil.make_archive(study, "zip", study), tmp_path / "bare"):
        assert column(source) == values(range(4))
    (tmp_path / "cut.zip").write_bytes((tmp_path / "study.zip").read_bytes()[:-99])
    with pytest.raises(Nas3dError, match=r"cut\.zip cannot be unpacked"):
        read_scan(tmp_path / "cut.zip")


@pytest.mark.parametrize("kept", [300, -20])
def test_a_slice_that_is_cut_short_is_named(tmp_path, kept):
    last = write_series(tmp_path, range(4)) / "96"
    last.write_bytes(last.read_bytes()[:kept])
    with pytest.raises(Nas3dError, match=r"96 .*(damaged|cut short)"):
        read_scan(tmp_path)


def test_mri_is_never_in_hounsfield_units(tmp_path):
    assert read_scan(write_series(tmp_path, range(3), Modality="MR")).units != "HU"


def test_a_nifti_file_is_read_on_its_sform_though_that_is_not_square(tmp_path):
    affine = np.diag([-1.0, -2, 3, 1])
    affine[1, 2] = 0.01
    image = nibabel.Nifti1Image(np.arange(-99, -39, dtype="i2").reshape(3, 4, 5), affine)
    image.set_qform(np.eye(4), 1)
    image.to_filename(tmp_path / "scan.nii.gz")
    scan = read_scan(tmp_path / "scan.nii.gz")
    np.testing.assert_allclose(scan.axes_mm, [[0, -0.01, 3], [0, 2, 0], [1, 0, 0]], atol=1e-6)
    write_nifti(tmp_path / "map.nii", scan.voxels, scan)
    np.testing.assert_allclose(nibabel.load(tmp_path / "map.nii").affine, affine, atol=1e-6)


def test_names_that_are_not_utf_8_are_read(tmp_path):
    folder = tmp_path / os.fsdecode(b"M\xfcller")
    expected = read_scan(write_volume(tmp_path / "plain.mha", 0)).voxels
    write_series(folder / "dicom", range(3), os.fsdecode(b"\xe9"))
    assert column(folder / "dicom") == values(range(3))
    for name in (b"caf\xe9.mha", b"plain.mha", b"caf\xe9.nii.gz"):
        copy = write_volume(tmp_path / f"x.{name.decode('latin-1').partition('.')[2]}", 0)
        np.testing.assert_array_equal(
            read_scan(copy.rename(folder / os.fsdecode(name))).voxels, expected
        )


@pytest.mark.parametrize("compressor", ["JPEG", "JPEG2000"])
def test_compressed_slices_keep_their_values(tmp_path, compressor, request):
    # GDCM's writer leaves the whole process in the C locale.
    request.addfinalizer(partial(locale.setlocale, locale.LC_ALL, locale.setlocale(locale.LC_ALL)))
    volume = np.random.default_rng(0).integers(-1000, 2000, (3, 16, 16), np.int16)
    writer = sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    writer.SetImageIO("GDCMImageIO")
    for z, plane in enumerate(volume):
        image = sitk.GetImageFromArray(plane)
        tags = {"0008|0060": "CT", "0020|000e": "1.2", "0020|0032": f"0\\0\\{z}"}
        for tag, value in (tags | {"0020|0037": "1\\0\\0\\0\\1\\0"}).items():
            image.SetMetaData(tag, value)
        writer.SetFileName(str(tmp_path / f"{z}.dcm"))
        writer.SetUseCompression(True)
        writer.SetCompressor(compressor)
        writer.Execute(image)
    assert pydicom.dcmread(tmp_path / "0.dcm").file_meta.TransferSyntaxUID.is_compressed
    np.testing.assert_array_equal(read_scan(tmp_path).voxels, volume)


def test_the_libraries_own_test_files_are_read_or_refused_by_name():
    folders = Path(pydicom.__file__).parent / "data/test_files", Path(nibabel.__file__).parent
    sources = [*folders[0].rglob("*"), *folders[1].glob("**/tests/data/*")]
    read = set()
    for source in sources:
        try:
            scan = read_scan(source)
        except Nas3dError as error:
            assert source.name in str(error) or source.parent.name in str(error)
        else:
            assert scan.voxels.ndim == 3 and np.isfinite(scan.spacing).all()
            read.add(source.name)
    assert read >= {"anatomical.nii", "standard.nii.gz", "CT5N"}
