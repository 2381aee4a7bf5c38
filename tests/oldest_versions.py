"""The device commands, for `make test` to run on the lowest versions that setup.cfg allows.

It needs only the device install, so it is a script and not a pytest file.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from dicom_files import write_series

from nas3d.ct.scans.phantoms import write_phantoms
from nas3d.stereo.images import read_disparity, write_disparity


def nas3d(*words):
    command = [sys.executable, "-m", "nas3d", *map(str, words)]
    output = subprocess.check_output(command, stderr=subprocess.PIPE, text=True)
    return json.loads(output) if "--json" in words else output


def stereo(home):
    noise = np.random.default_rng(0).integers(0, 256, (32, 72), np.uint8)
    wall = cv2.normalize(cv2.GaussianBlur(noise, (0, 0), 1.5), None, 0, 255, cv2.NORM_MINMAX)
    write_disparity(home / "pair/disp0.pfm", np.full((32, 64), 8, np.float32))
    views = home / "pair/im0.png", home / "pair/im1.png"
    for path, view in zip(views, (wall[:, :64], wall[:, 8:]), strict=True):
        cv2.imwrite(str(path), view)
    nas3d(
        "predict", home / "bundle", *views, "--focal=80", "--baseline=20cm", "--out", home / "out"
    )
    assert abs(np.nanmedian(read_disparity(home / "out/depth.pfm")) - 2) < 0.2
    assert nas3d("evaluate", home / "bundle", "--data", home / "pair", "--json")["pairs"] == 1
    assert nas3d("profile", home / "bundle", "--json")["latency"]["measured"]


def ct(home):
    write_phantoms(home / "scans", 10, seed=1)
    assert nas3d("cohort", home / "scans", "--out", home / "cohort", "--json")["scans"] == 10
    bundle, scan = home / "run/bundle", home / "scans/lesion/synthetic-1.nii"
    assert nas3d("evaluate", bundle, "--data", home / "scans", "--json")["n"] == 10
    assert nas3d("cam", bundle, scan, "--out", home / "maps", "--json")["map_cells"]
    series = write_series(home / "dicom", range(4))
    assert nas3d("predict", bundle, series, "--out", home / "p.csv", "--json")["count"] == 1


def thick_slices(home):
    scan, out = home / "scan.nii.gz", home / "p.csv"
    assert nas3d("predict", home / "bundle", scan, "--out", out, "--json")["count"] == 1


if __name__ == "__main__":
    assert np.__version__.startswith("1."), "these are not the lowest versions"
    assert "predict" in nas3d("--help") and "--calib" in nas3d("predict", "--help")
    assert nas3d("doctor", "--json")["backends"]["onnxruntime-cpu"]["ready"]
    with tempfile.TemporaryDirectory() as scratch:
        stored = shutil.copytree(Path(__file__).parent / "stored", Path(scratch, "stored"))
        try:
            for version in ("1", "2"):  # those with a stereo bundle
                stereo(stored / version)
            ct(stored / "1")
            thick_slices(stored / "3")
        except subprocess.CalledProcessError as error:
            sys.exit(error.stderr)
    print("the device commands run on the lowest versions")
