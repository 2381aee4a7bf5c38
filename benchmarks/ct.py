"""The CT figures of docs/benchmarks.md.

    NAS3D_DATA=FOLDER python benchmarks/ct.py RUNS [PART ...] [--seeds 3] [--minutes 15]

FOLDER holds ct/adrenalmnist3d_64.npz and ct/nodules. RUNS keeps the runs, so the benchmark resumes,
and two processes can share it if they take different parts. Each run has one thread.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

import nas3d
from nas3d.ct.cohort.store import Cohort
from nas3d.ct.intervals import percentiles
from nas3d.ct.metrics import Cases
from nas3d.ct.predictions import tested_cases
from nas3d.ct.scans.nifti import write_nifti
from nas3d.ct.scans.phantoms import SPACING_MM, phantom

RIVALS: dict[str, dict[str, Any]] = {
    "searched": {},
    "random": {"strategy": "random"},
    **{name: {"space": name} for name in ("resnet3d101", "densenet3d121", "mc3_18")},
}
PARTS = (*RIVALS, "nodules", "phantoms")


def train(run: Path, seed: int, minutes: float, **keys: Any) -> Mapping[str, Any]:
    return nas3d.search("ct", run, seed=seed, minutes=minutes, threads=1, device="cpu", **keys)


def tested(run: Path) -> Cases:
    return tested_cases(run)[1]


def difference(first: list[Cases], second: list[Cases]) -> str:
    """Of mean AUCs, with an interval from the same resamples of patients."""
    points = [np.mean([cases.point()["auc"] for cases in side]) for side in (first, second)]
    draws = [np.mean([cases.resampled_auc() for cases in side], 0) for side in (first, second)]
    return f"{points[0] - points[1]:+.3f} {percentiles(draws[0] - draws[1])}"


def adrenal(runs: Path, data: Path, name: str, seeds: int, minutes: float) -> None:
    folders = [runs / f"{name}-{seed}" for seed in range(seeds)]
    keys = RIVALS[name] | {"data": data / "ct/adrenalmnist3d_64.npz"}
    for seed, folder in enumerate(folders):
        result = train(folder, seed, minutes, **keys)
        print(
            f"adrenal, {name}, seed {seed}: test AUC {result['test']['auc']} "
            f"{result['test']['auc_ci']}, {result['params']:,} parameters, "
            f"{result['latency']['median_ms']} ms, {result['steps']} steps"
        )
    searched = [runs / f"searched-{seed}" for seed in range(seeds)]
    if name != "searched" and all((run / "result.json").exists() for run in searched):
        gap = difference([*map(tested, searched)], [*map(tested, folders)])
        print(f"adrenal, searched less {name}: {gap}")


def nodules(runs: Path, data: Path, seeds: int, minutes: float) -> None:
    folders = [runs / f"nodules-{seed}" for seed in range(seeds)]
    for seed, folder in enumerate(folders):
        test = train(folder, seed, minutes, data=data / "ct/nodules", k_fold="yes")["test"]
        print(f"nodules, seed {seed}: AUC {test['auc']} {test['auc_ci']} on {test['n']} cases")
    scans = sorted(Cohort.load(folders[0] / "cohort").scans, key=lambda scan: scan["hash"])
    sizes = np.log([scan["survey"]["object_size"] for scan in scans])
    size_alone = Cases.of_scans(
        [int(scan["label"] == "malignant") for scan in scans],
        np.column_stack([-sizes, sizes]),
        [scan["patient"] for scan in scans],
    )
    gap = difference([*map(tested, folders)], [size_alone])
    print(f"nodules, size alone: AUC {size_alone.point()['auc']:.4f}; searched less size: {gap}")


def phantoms(runs: Path, seeds: int, minutes: float) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        file, out = Path(scratch, "synthetic.nii"), Path(scratch, "cam")
        for seed in range(seeds):
            bundle, hits = runs / f"phantoms-{seed}/bundle", 0
            train(bundle.parent, seed, minutes)
            for index in range(200):
                scan, lesion = phantom(np.random.default_rng([10**6, index]), lesion=True)
                write_nifti(file, scan.voxels, scan)
                peak = nas3d.cam(bundle, file, out, target="lesion", overwrite=True)["peak_voxel"]
                hits += bool(peak and lesion[tuple(peak[::-1])])
            print(f"synthetic phantoms, seed {seed}: CAM's peak in {hits} of 200 unseen lesions")
        time_a_large_series(bundle, Path(scratch))


def time_a_large_series(bundle: Path, scratch: Path) -> None:
    voxels = phantom(np.random.default_rng(0), lesion=True)[0].voxels
    steps = np.multiply(voxels.shape, SPACING_MM) / (300, 512, 512)
    (scratch / "series").mkdir()
    writer, rng = sitk.ImageFileWriter(), np.random.default_rng(0)
    writer.KeepOriginalImageUIDOn()
    for index in range(300):
        rows, columns = (np.arange(512) * side // 512 for side in voxels.shape[1:])
        plane = voxels[index * len(voxels) // 300][rows][:, columns] + rng.normal(0, 15, (512, 512))
        image = sitk.GetImageFromArray(plane.astype(np.int16))
        image.SetSpacing(steps[:0:-1].tolist())
        tags = {"0008|0060": "CT", "0020|000e": "1.2.3", "0020|0037": "1\\0\\0\\0\\1\\0"}
        for tag, value in (tags | {"0020|0032": f"0\\0\\{index * steps[0]:.4f}"}).items():
            image.SetMetaData(tag, value)
        writer.SetFileName(str(scratch / f"series/{index}.dcm"))
        writer.Execute(image)
    command = [sys.executable, "-m", "nas3d", "cam", str(bundle), str(scratch / "series"), "--json"]
    start = time.monotonic()
    summary = json.loads(subprocess.check_output([*command, "--out", str(scratch / "large")]))
    seconds = time.monotonic() - start
    peak_gb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    print(f"512x512x300 DICOM to CAM ({summary['prediction']}): {seconds:.1f} s, {peak_gb:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", type=Path)
    parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--minutes", type=float, default=15)
    args = parser.parse_args()
    for part in args.parts:
        if part == "phantoms":
            phantoms(args.runs, args.seeds, args.minutes)
        elif part == "nodules":
            nodules(args.runs, Path(os.environ["NAS3D_DATA"]), args.seeds, args.minutes)
        else:
            adrenal(args.runs, Path(os.environ["NAS3D_DATA"]), part, args.seeds, args.minutes)


if __name__ == "__main__":
    main()
