import json
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from conftest import ROOT, TINY_CT, WITHOUT_TORCH, assert_one_error, command, write_volume
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import ndimage
from torch import nn

import nas3d
from nas3d.ct.cam.geometry import Geometry
from nas3d.ct.cam.grad_cam import grad_cam, rebuild
from nas3d.ct.cam.maps import faithful_map, on_scan, peak_of, write_cam
from nas3d.ct.cam.occlusion import EvidenceMap
from nas3d.ct.cam.pictures import colours
from nas3d.ct.cam.tracing import GeometryTracer
from nas3d.ct.heads import class_evidence
from nas3d.ct.scans.nifti import write_nifti
from nas3d.ct.scans.phantoms import phantom
from nas3d.search_spaces import load_space

BRIGHTNESS = """
import torch
from torch import nn

class Brightness(nn.Module):
    def __init__(self, classes, size):
        super().__init__()
        self.unused, self.pool = nn.Parameter(torch.ones(1)), {pool}

    def forward(self, volume):
        bright = self.pool(volume) - 0.5 + 0 * self.unused
        maps = torch.cat([-bright, bright], 1)
        return maps.mean((2, 3, 4)), maps
"""


def unseen_phantom(folder, index):
    scan, lesion = phantom(np.random.default_rng([12345, index]), lesion=True, small=True)
    write_nifti(folder / "phantom.nii", scan.voxels, scan)
    return folder / "phantom.nii", lesion


@pytest.mark.parametrize("pool", ["nn.AvgPool3d(2)", "nn.AvgPool3d(3, 2, 1)"])
@pytest.mark.parametrize("flips", ["all", "none"])
def test_the_map_lies_on_the_scans_own_grid(tmp_path, pool, flips, monkeypatch):
    monkeypatch.setattr("nas3d.ct.model.require_likeness", lambda *_: None)
    for index in range(10):
        write_volume(tmp_path / f"scans/{index % 2}/{index}.nii", index, 1, (16, 32, 48))
    (tmp_path / "space.py").write_text(BRIGHTNESS.format(pool=pool))
    keys = TINY_CT | {
        "volume": "16x32x48",
        "steps": 1,
        "space": f"{tmp_path}/space.py:Brightness",
    }
    nas3d.search("ct", tmp_path / "run", data=tmp_path / "scans", flips=flips, **keys)

    voxels = np.full((24, 40, 56), -1000, np.int16)
    voxels[2:20, 10:38, 3:40] = -600  # a body off the centre, which preprocessing crops to
    voxels[4:10, 26:34, 8:16] = 500
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing((0.8, 1.1, 2.5))
    image.SetOrigin((10, -20, 30))
    image.SetDirection((0, -1, 0, 1, 0, 0, 0, 0, -1))
    sitk.WriteImage(image, tmp_path / "scan.nii.gz")
    summary = nas3d.cam(
        tmp_path / "run/bundle", tmp_path / "scan.nii.gz", tmp_path / "cam", target="1"
    )

    saved = sitk.ReadImage(tmp_path / "cam/cam.nii.gz")
    assert saved.GetSize() == image.GetSize()
    for part in ("GetSpacing", "GetOrigin", "GetDirection"):
        assert getattr(saved, part)() == pytest.approx(getattr(image, part)())
    assert image[summary["peak_voxel"]] == 500
    heat = sitk.GetArrayFromImage(saved)
    centre = np.average(np.indices(heat.shape).reshape(3, -1), 1, heat.ravel())
    assert centre == pytest.approx((6.5, 29.5, 11.5), abs=0.3)
    assert (summary["map_cells"], summary["cell_unit"]) == ([8, 16, 24], "mm")


def test_colour_means_the_same_evidence_on_every_scan(phantom_run, tmp_path):
    peaks = {}
    for lesion in (False, True):
        scan, _ = phantom(np.random.default_rng(7), lesion, small=True)
        write_nifti(tmp_path / "scan.nii", scan.voxels, scan)
        out = tmp_path / str(lesion)
        nas3d.cam(phantom_run / "bundle", tmp_path / "scan.nii", out, target="lesion")
        peaks[lesion] = sitk.GetArrayFromImage(sitk.ReadImage(out / "cam.nii.gz")).max()
    assert peaks[False] < 0.4 < 0.7 < peaks[True] <= 1
    assert colours(np.array([[0, 1]], np.float32))[0].argmax(1).tolist() == [2, 0]


@settings(max_examples=20)
@given(
    size=st.tuples(*[st.integers(8, 70)] * 3),
    name=st.sampled_from(["compact_ct", "covidnet3d_s"]),
    mirrored=st.booleans(),
)
@example(size=(52, 52, 52), name="compact_ct", mirrored=True)
def test_a_cell_lies_where_its_voxels_are_at_any_size(size, name, mirrored):
    """With weights that only average, a ramp comes out as each cell's place."""
    network = shapes_only(name, size)
    volume = torch.zeros(1, 1, *size)
    with torch.no_grad(), GeometryTracer(volume) as tracer:
        maps = network(volume)
    geometry, cells = tracer.geometry(maps, mirrored), maps.shape[2:]
    assert geometry == Geometry.of_halvings(size, cells, name == "compact_ct", mirrored) or (
        1 in cells
    )
    for axis in range(3):
        ramp = torch.from_numpy(np.indices(size, np.float32)[axis])[None, None]
        with torch.no_grad():
            places = network(ramp) / network(torch.ones_like(ramp))
        middle = [count // 2 for count in cells]
        centre = tracer.geometry(maps).offsets[axis] + middle[axis] * geometry.strides[axis]
        if cells[axis] >= 5:  # so that padding is out of the cell's reach
            assert places[(0, 0, *middle)].item() == pytest.approx(centre, abs=0.01)


def shapes_only(name, size):
    """The space's strided convolutions, with one channel and even weights."""
    space = load_space(name, {"classes": 2, "size": size})
    convolutions = [m for m in space.bind(space.smallest()).modules() if isinstance(m, nn.Conv3d)]
    layers = [
        nn.Conv3d(1, 1, conv.kernel_size, conv.stride, conv.padding, bias=False)
        for conv in convolutions
        if max(conv.stride) > 1
    ]
    for layer in layers:
        nn.init.ones_(layer.weight)
    return nn.Sequential(*layers)


def test_a_negative_map_is_all_zeros_with_a_notice(phantom_run, tmp_path):
    model = nas3d.load(phantom_run / "bundle")
    found = model(unseen_phantom(tmp_path, 0)[0])
    coarse = EvidenceMap(-1 - abs(found.maps[0]), model.heads[0].geometry, "cam")
    summary = write_cam(model, found, "lesion", coarse, tmp_path)
    assert (summary["positive_evidence"], summary["peak_voxel"]) == (False, None)
    assert not sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "cam.nii.gz")).any()


def test_the_peak_finds_unseen_lesions(phantom_run, tmp_path):
    model, hits = nas3d.load(phantom_run / "bundle"), []
    for index in range(6):
        path, lesion = unseen_phantom(tmp_path, index)
        coarse = faithful_map(model, found := model(path), "lesion")
        hits.append(ndimage.binary_dilation(lesion).flat[on_scan(model, found, coarse).argmax()])
    assert sum(hits) >= 5


def test_a_misplaced_map_is_replaced_by_one_that_points_at_the_lesion(phantom_run, tmp_path):
    model, (path, lesion) = nas3d.load(phantom_run / "bundle"), unseen_phantom(tmp_path, 2)
    found, (head,) = model(path), model.heads
    own = faithful_map(model, found, "lesion")
    peak = np.array(own.peak(model.size))
    away = np.where(peak < np.divide(model.size, 2), 0.3, -0.3) * model.size
    misplaced = replace(head.geometry, offsets=(head.geometry.offsets + away).tolist())
    model.heads = [replace(head, family="whole", geometry=misplaced)]
    coarse = faithful_map(model, found, "lesion")
    assert (own.method, coarse.method) == ("cam", "occlusion")
    gap = abs(peak_of(on_scan(model, found, coarse)) - np.argwhere(lesion).mean(0))
    assert (gap < 0.15 * np.array(lesion.shape)).all()


def test_grad_cam_works_at_any_layer_and_leaves_no_hooks(tmp_path):
    bundle, path = ROOT / "tests/stored/2/run/bundle", unseen_phantom(tmp_path, 1)[0]
    model = nas3d.load(bundle)
    network, found = rebuild(model, model.heads[0], None), model(path)
    last = grad_cam(network, found.volume, 1, "stages", mirrored=True)[0]
    assert np.corrcoef(last.ravel(), class_evidence(found.maps, 1).ravel())[0, 1] > 0.99
    assert not any(module._forward_hooks for module in network.modules())
    early = nas3d.cam(bundle, path, tmp_path / "cam", layer="stages.0")
    assert np.prod(early["map_cells"]) > last.size
    result = command("cam", bundle, path, "--out", tmp_path / "x", "--layer", "?")
    assert_one_error(result, "unknown layer", "stages.0")


def test_the_command_needs_no_torch_and_says_synthetic(phantom_run, tmp_path):
    arguments = (phantom_run / "bundle", unseen_phantom(tmp_path, 2)[0], "--out")
    result = command("cam", *arguments, tmp_path / "a", script=WITHOUT_TORCH)
    assert "synthetic" in result.stdout
    assert "cells of" in result.stdout
    assert len(list((tmp_path / "a").glob("*.png"))) == 3
    result = command(*arguments, tmp_path / "b", "--json", script=(str(ROOT / "tools/cam.py"),))
    assert json.loads(result.stdout)["prediction"] == "lesion"
    result = command("cam", *arguments, tmp_path / "c", "--layer", "stages", script=WITHOUT_TORCH)
    assert_one_error(result, "pip install")
