"""Reading CT scans, and the one preprocessing path."""

import cv2
import numpy as np
import pytest
import SimpleITK as sitk
from conftest import write_volume
from dicom_files import write_series, write_slice
from pydicom.uid import (
    JPEGLosslessSV1,
    RLELossless,
)

from nas3d import Nas3dError
from nas3d.artifacts.files import visible_files
from nas3d.ct.preprocessing import Preprocessing, Survey, check_kind
from nas3d.ct.scans.dicom_frames import read_planes
from nas3d.ct.scans.dicom_series import choose_stack
from nas3d.ct.scans.files import read_scan


def test_a_localizer_in_the_series_is_dropped_and_reported(tmp_path):
    write_series(tmp_path, range(0, 16, 2))
    coronal = {
        "ImageOrientationPatient": [1, 0, 0, 0, 0, -1],
        "ImageType": ["ORIGINAL", "LOCALIZER"],
    }
    write_slice(tmp_path / "scout", np.ones((8, 8)), (0, 0, 5), **coronal)
    scan = read_scan(tmp_path)
    assert scan.voxels[:, 0, 0].tolist() == list(range(-1000, -840, 20))
    assert scan.spacing[0] == 2
    assert scan.notes == ["left out, localizer: scout"]


@pytest.mark.parametrize("other", [{"SeriesInstanceUID": "1.2.4"}, {"AcquisitionNumber": 2}])
def test_two_series_are_never_merged(tmp_path, other):
    write_series(tmp_path, range(4), "a")
    write_series(tmp_path, range(6), "b", **other)
    scan = read_scan(tmp_path)
    assert len(scan.voxels) == 6
    assert scan.notes == ["chose series 2 (6 slices from b99) over series 2 (4 slices from a99)"]


def test_two_patients_in_one_folder_are_refused(tmp_path):
    write_series(tmp_path / "a", range(4))
    write_series(tmp_path / "b", range(4), SeriesInstanceUID="1.2.4", PatientID="OTHER")
    with pytest.raises(Nas3dError, match="several patients"):
        read_scan(tmp_path)


def test_a_gap_is_resampled_and_named_and_jitter_is_silent(tmp_path):
    scan = read_scan(write_series(tmp_path / "gap", [0, 2, 4, 8, 10]))
    assert scan.voxels[:, 0, 0].tolist() == [-1000, -980, -960, -940, -920, -900]
    assert scan.notes == ["slices are 2 to 4 mm apart: resampled to 2 mm"]
    assert read_scan(write_series(tmp_path / "even", [0, 2.001, 3.999, 6, 8.001])).notes == []
    with pytest.raises(Nas3dError, match="a gap of 96 mm"):
        read_scan(write_series(tmp_path / "torn", [0, 2, 4, 100, 102]))


def test_a_sheared_sphere_comes_out_round(tmp_path):
    rows, columns = np.indices((48, 32))
    for z in range(32):
        start = z * np.tan(np.radians(20))
        ball = (z - 16) ** 2 + (rows + start - 28) ** 2 + (columns - 16) ** 2 <= 12**2
        write_slice(tmp_path / f"{z}.dcm", 24 + 1000 * ball, (0, start, z), GantryDetectorTilt=0)
    scan = read_scan(tmp_path)
    assert "tilt of 20.0 degrees" in scan.notes[0]
    inside = np.argwhere(scan.voxels > -500) @ scan.axes_mm + scan.origin_mm
    assert np.linalg.norm(inside - (16, 28, 16), axis=1).max() < 13
    assert len(inside) == pytest.approx(4 / 3 * np.pi * 12**3, rel=0.03)


def test_each_slice_has_its_own_rescale(tmp_path):
    write_slice(tmp_path / "a", np.full((4, 4), 24), (0, 0, 0))
    write_slice(
        tmp_path / "b", np.full((4, 4), 24), (0, 0, 1), RescaleSlope=0.5, RescaleIntercept=-1000
    )
    assert read_scan(tmp_path).voxels[:, 0, 0].tolist() == [-1000, -988]


def test_compressed_slices_are_equal_or_name_their_syntax(tmp_path):
    plain = read_scan(write_series(tmp_path / "plain", range(3)))
    packed = read_scan(write_series(tmp_path / "rle", range(3), syntax=RLELossless))
    np.testing.assert_array_equal(packed.voxels, plain.voxels)
    with pytest.raises(Nas3dError, match=r"transfer syntax 1\.2\.840\.10008\.1\.2\.4\.70.*GDCM"):
        read_scan(write_series(tmp_path / "jpeg", range(3), syntax=JPEGLosslessSV1))


def test_any_orientation_and_format_gives_one_tensor(tmp_path):
    stored = np.random.default_rng(0).integers(200, 300, (8, 12, 16))
    stored[2:5, 3:6, 13:] = 2000  # DICOM's columns run to the patient's left
    sources = [write_series(tmp_path / "dicom", range(0, 16, 2), volume=stored)]
    image = sitk.GetImageFromArray((stored - 1024).astype(np.int16))
    image.SetSpacing((1, 1, 2))
    for name in ("LPS.nii", "RAS.nii.gz", "ASL.mha", "IRP.nrrd"):
        sitk.WriteImage(sitk.DICOMOrient(image, name[:3]), tmp_path / name)
        sources.append(tmp_path / name)
    scans = [read_scan(source) for source in sources]
    preprocessing = Preprocessing.fit([Survey.of(scans[0])])
    tensors = [preprocessing.to_grid(scan, Survey.of(scan)) for scan in scans]
    for scan, tensor in zip(scans, tensors, strict=True):
        np.testing.assert_array_equal(tensor, tensors[0])
        np.testing.assert_array_equal(scan.as_stored(scan.upright()), scan.voxels)
        assert scan.content_hash == scans[0].content_hash
    assert np.unravel_index(tensors[0].argmax(), tensors[0].shape)[2] >= 13


def test_nifti_is_scaled_once_and_other_units_are_noticed(tmp_path):
    path = tmp_path / "scaled.nii"
    sitk.WriteImage(
        sitk.GetImageFromArray(np.arange(24, 32, dtype=np.int16).reshape(2, 2, 2)), path
    )
    content = bytearray(path.read_bytes())
    content[112:120] = np.array([1, -1024], "<f4").tobytes()
    path.write_bytes(content)
    scan = read_scan(path)
    assert (scan.voxels.min(), scan.notes) == (-1000, [])

    sitk.WriteImage(
        sitk.GetImageFromArray(np.linspace(0, 1, 8).reshape(2, 2, 2)), tmp_path / "u.nii"
    )
    unit = read_scan(tmp_path / "u.nii")
    assert "not HU" in unit.notes[0]
    with pytest.raises(Nas3dError, match="'0 to 1', not the cohort's 'HU'"):
        check_kind(Survey.of(unit), Survey.of(scan).kind, "u.nii")


@pytest.mark.parametrize("suffix", [".png", ".TIF", ".jpg"])
def test_slice_pictures_stack_in_number_order(tmp_path, suffix):
    for index in (1, 2, 10):
        cv2.imwrite(str(tmp_path / f"slice {index}{suffix}"), np.full((8, 8), 10 * index, np.uint8))
    assert read_scan(tmp_path).voxels[:, 0, 0].tolist() == [10, 20, 100]


def test_a_medmnist_item_is_read_alone(tmp_path):
    images = np.random.default_rng(0).integers(0, 255, (3, 4, 4, 4), np.uint8)
    np.savez_compressed(tmp_path / "m.npz", test_images=images)
    for index in (2, 0):
        np.testing.assert_array_equal(
            read_scan(f"{tmp_path}/m.npz#test/{index}").voxels, images[index]
        )
    with pytest.raises(Nas3dError, match="test/0 to test/2"):
        read_scan(f"{tmp_path}/m.npz#test/3")


@pytest.mark.parametrize("name", ["cut.nii", "cut.nii.gz", "cut.mha", "cut.nrrd"])
def test_a_volume_that_is_cut_short_is_refused(tmp_path, name):
    path = write_volume(tmp_path / name, 0, shape=(30, 30, 30))
    path.write_bytes(path.read_bytes()[:-3000])
    with pytest.raises(Nas3dError, match=name):
        read_scan(path)


def test_an_object_larger_than_the_field_is_squeezed_not_cut(tmp_path):
    small = read_scan(write_volume(tmp_path / "small.nii", 0, True))
    large = read_scan(write_volume(tmp_path / "large.nii", 0, shape=(32, 48, 48)))
    large.voxels[-4:, -4:, -4:] = 500
    tensor = Preprocessing.fit([Survey.of(small)]).to_grid(large, Survey.of(large))
    assert tensor.shape == (8, 12, 12)
    assert tensor[-1, -1, -1] == tensor.max() > 0.8


@pytest.mark.parametrize(
    ("name", "count", "steps", "mean"),
    [
        ("LIDC-IDRI-0001", 16, [2.5], -860.93),
        ("LIDC-IDRI-0002", 12, [1.25], -1029.50),
        ("LIDC-IDRI-0003", 11, [2.5], -848.40),
        ("head-tilt-uneven", 28, [1.08, 4.0, 7.0], -661.73),
        ("phantom-study", 28, [5.0], -830.61),
    ],
)
def test_real_series_give_their_known_values(real_data, name, count, steps, mean):
    folder = real_data / "ct/dicom" / name
    stack = choose_stack(folder, visible_files(folder))[0]
    assert len(stack.frames) == count
    assert np.unique(np.diff(stack.heights_mm).round(2)).tolist() == steps
    assert np.mean(
        [next(read_planes([frame]))[1] for frame in stack.frames], dtype=float
    ) == pytest.approx(mean, abs=0.01)
    scan = read_scan(folder)
    if len(steps) == 1:
        assert scan.voxels.mean(dtype=float) == pytest.approx(mean, abs=0.01)
    else:
        assert "tilt of 18.5 degrees" in scan.notes[1]
