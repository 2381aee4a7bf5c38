"""A model refuses what is unlike its cohort, and passes other scanners' scans."""

import numpy as np
import pytest
from scipy import ndimage

import nas3d
from nas3d import Nas3dError
from nas3d.ct.cohort.sources import list_scans
from nas3d.ct.likeness import ranges_of, require_likeness, traits_of
from nas3d.ct.preprocessing import Survey
from nas3d.ct.scans.files import read_scan
from nas3d.ct.scans.nifti import write_nifti
from nas3d.ct.scans.phantoms import phantom
from nas3d.ct.scans.scan import Scan


def traits(scan):
    return traits_of(scan, Survey.of(scan))


def like(scan, voxels):
    return Scan(voxels.astype(np.float32), scan.axes_mm, scan.origin_mm)


def strangers(chest):
    rng, middle = np.random.default_rng(0), len(chest.voxels) // 2
    noise = rng.normal(-400, 400, chest.voxels.shape)
    return {
        "length": like(chest, chest.voxels[middle:][: round(40 / chest.spacing[0])]),
        "neighbouring": like(chest, noise),
        "air": like(chest, (chest.voxels.clip(-1000) + 1000) / 3 + rng.normal(0, 15, noise.shape)),
    }


def test_a_slab_noise_and_mri_get_no_diagnosis_and_their_rows_say_why(phantom_run, tmp_path):
    chest = phantom(np.random.default_rng(5), True)[0]
    scans = {"chest": chest} | strangers(chest)
    for name, scan in scans.items():
        write_nifti(tmp_path / f"{len(name)}.nii", scan.voxels, scan)
    sources = [tmp_path / f"{len(name)}.nii" for name in scans]
    good, *rows = nas3d.load(phantom_run / "bundle").predict_files(sources, tmp_path / "p.csv")[
        "rows"
    ]
    assert good["prediction"] == "lesion"
    for cause, row in zip(list(scans)[1:], rows, strict=True):
        assert row["prediction"] == ""
        assert "unlike the model's cohort" in row["error"] and cause in row["error"]


def test_one_real_chest_admits_the_others_from_any_scanner_and_refuses_a_head(real_data):
    chests = list(map(read_scan, sorted((real_data / "ct/chests").glob("*.nii*"))))
    noise = np.random.default_rng(0).normal(0, 60, chests[0].voxels.shape)
    others = [
        like(chests[0], chests[0].voxels + noise),
        like(chests[1], ndimage.gaussian_filter(chests[1].voxels, 1.5) + 30),
        like(chests[2], chests[2].voxels[:, 20:-20, 15:-15]),
        Scan(chests[3].voxels[::2], chests[3].axes_mm * [[2], [1], [1]], chests[3].origin_mm),
    ]
    found = list(map(traits, chests + others))
    head = read_scan(real_data / "ct/dicom/head-tilt-uneven")
    for own in found[:4]:
        ranges = ranges_of([own])
        for each in found:
            require_likeness(each, ranges, "a chest")
        for scan in (head, *strangers(chests[0]).values()):
            with pytest.raises(Nas3dError, match="unlike"):
                require_likeness(traits(scan), ranges, "it")


def test_a_few_real_heads_admit_all_the_others(real_data):
    entries = list_scans(real_data / "ct/head/labels.csv").entries
    found = [traits(read_scan(entry.source)) for entry in entries]
    ranges = ranges_of(found[:8])
    assert len(found) == 82
    for each in found:
        require_likeness(each, ranges, "a head")
