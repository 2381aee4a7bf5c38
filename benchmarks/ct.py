"""The CT figures of docs/benchmarks.md.

    NAS3D_DATA=DATA python benchmarks/ct.py RUNS [PART ...] [--minutes 15] [--set KEY=VALUE ...]

DATA/ct holds adrenalmnist3d_64.npz, nodules and head. A part may also be the folder of any cohort
with labels.csv and lesions.csv. RUNS keeps the runs, so the benchmark resumes. Each has one thread.
"""

import argparse
import csv
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
import torch

import nas3d
from nas3d.artifacts.config import parse_overrides
from nas3d.backends.runner import Feeds
from nas3d.ct.cam.maps import faithful_map, on_scan, peak_of
from nas3d.ct.families.ensemble import Ensemble
from nas3d.ct.families.task import FamiliesTask
from nas3d.ct.families.verdict import best_of_each, read_verdict, votes_of
from nas3d.ct.lesions import LesionSheet
from nas3d.ct.metrics import Cases, auc_difference
from nas3d.ct.predictions import tested
from nas3d.ct.scans.phantoms import SHAPE, SPACING_MM, phantom
from nas3d.train.config import fresh_space
from nas3d.train.finished import TrainedRun

COHORTS: dict[str, dict[str, Any]] = {
    "adrenal": {"data": "adrenalmnist3d_64.npz"},
    "crops": {"data": "nodules", "k_fold": True},
    "head": {"data": "head/labels.csv"},
}


def search(run: Path, **keys: Any) -> None:
    start = time.monotonic()
    result: Any = nas3d.search("ct", run, **{"threads": 1, "device": "cpu", "report": False} | keys)
    print(
        f"{run.name}: test AUC {result['test']['auc']} {result['test']['auc_ci']}, "
        f"{result['arch'].get('family', '')}, {result['latency']['median_ms']} ms, "
        f"{(time.monotonic() - start) / 60:.1f} minutes"
    )


@torch.no_grad()
def each_network(run: Path) -> None:
    """Test AUCs, as means over the folds: of each family's best network, and the median of all.

    In a run with strategy=random, that median is the median random draw's.
    """
    trained, aucs = TrainedRun.open(run), defaultdict[str, list[float]](list)
    if not isinstance(trained.task, FamiliesTask):
        return
    for task in trained.task.folds():
        members = best_of_each(run, read_verdict(task.contest_folder))
        space, scans = fresh_space(trained.config, task), task.scans.within("test")
        each = Ensemble(run, space, [[(member, 1.0)] for member in members])
        volumes = (torch.from_numpy(task.scans.volume(scan))[None, None] for scan in scans)
        logits = torch.stack([torch.cat(each(volume)[::2]) for volume in volumes], 1).double()
        found = [task.metrics_of(scans, own)["auc"] for own in logits.numpy()]
        families = [member.family for member in members]
        for family in dict.fromkeys(families):
            aucs[family].append(found[families.index(family)])
        aucs["median"].append(statistics.median(found))
        aucs["candidates"].append(len(found))
    print(f"{run.name}, alone:", ", ".join(f"{k} {np.mean(x):.3f}" for k, x in aucs.items()))


def against_size(run: Path) -> None:
    scans = sorted(TrainedRun.open(run).task.cohort.scans, key=lambda scan: scan["hash"])  # type: ignore[attr-defined]
    sizes, ours = np.log([scan["survey"]["object_size"] for scan in scans]), tested(run)[1]
    size = Cases.of_scans(ours.labels.tolist(), np.c_[-sizes, sizes], ours.patients.tolist())
    print(
        f"size alone: AUC {size.point()['auc']:.3f}; less that: {auc_difference(ours.cases, size)}"
    )


@torch.no_grad()
def peaks(run: Path, lesions: Path) -> None:
    """On the marked test scans. With folds, each is seen by the networks that it is new to."""
    model, trained = nas3d.load(run / "bundle"), TrainedRun.open(run)
    if not isinstance(trained.task, FamiliesTask):
        return
    rows, folds = trained.task.cohort.scans, trained.task.folds()
    sheet = LesionSheet(lesions, [(row["source"], row["patient"]) for row in rows])
    predictions = csv.DictReader((run / "test_predictions.csv").read_text().splitlines())
    right = {row["source"] for row in predictions if row["prediction"] == row["label"]}
    hits = {}
    for task in folds:
        if len(folds) > 1:
            votes = votes_of(run, [read_verdict(task.contest_folder)])
            model.runner = partial(_outputs, Ensemble(run, trained.space, [votes]))
        for index in set(task.scans.within("test")) & set(sheet.rows):
            found = model(rows[index]["source"])
            peak = peak_of(on_scan(model, found, faithful_map(model, found, rows[index]["label"])))
            marks = sheet.marks(index, found.scan) if peak else []
            hits[rows[index]["source"]] = any(
                m.holds(peak or (), found.scan.spacing) for m in marks
            )
    found_hits = [hit for source, hit in hits.items() if source in right]
    print(
        f"{run.name}: the map's peak is at the lesion in {sum(hits.values())} of {len(hits)} test "
        f"scans, and in {sum(found_hits)} of {len(found_hits)} true positives"
    )


def _outputs(network: Ensemble, feeds: Feeds) -> Feeds:
    logits, maps = network(torch.from_numpy(feeds["volume"]))
    return {"logits": logits.numpy(), "cam": maps.numpy()}


def time_a_large_series(bundle: Path, scratch: Path) -> None:
    voxels = phantom(np.random.default_rng(0), lesion=True, small=True)[0].voxels
    steps = np.multiply(SHAPE, SPACING_MM) / (300, 512, 512)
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
    parser.add_argument("parts", nargs="*", default=[*COHORTS, "series"])
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--set", nargs="*", default=[], help="such as strategy=random")
    args = parser.parse_args()
    torch.set_num_threads(1)
    keys, data = parse_overrides(args.set) | {"minutes": args.minutes}, os.environ["NAS3D_DATA"]
    for part in args.parts:
        run = args.runs / "-".join([Path(part).name, *args.set])
        if part == "series":
            search(run, **keys | {"minutes": 1.5, "phantoms": 200, "k_fold": False})
            with tempfile.TemporaryDirectory() as scratch:
                time_a_large_series(run / "bundle", Path(scratch))
            continue
        own = COHORTS.get(part, {"data": Path(part, "labels.csv").resolve()})
        search(run, **keys | own | {"data": Path(data, "ct", own["data"])})
        each_network(run)
        if part == "crops":
            against_size(run)
        elif part != "adrenal" and keys.get("strategy") != "random":
            peaks(
                run,
                Path(data, "ct/head/slices.csv") if part == "head" else Path(part, "lesions.csv"),
            )


if __name__ == "__main__":
    main()
