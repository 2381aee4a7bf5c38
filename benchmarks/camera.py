"""The camera figures of docs/benchmarks.md.

NAS3D_DATA=DATA python benchmarks/camera.py FOLDER [PART ...]
"""

import shutil
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from common import SCORED_SIZE, data, extracted, matcher, run_parts, stereo_sets, table

import nas3d
from nas3d.stereo.camera.check import check_views
from nas3d.stereo.camera.formats import read_calibration
from nas3d.stereo.datasets.layouts import find_pairs
from nas3d.stereo.evaluation import score_pairs
from nas3d.stereo.metrics import disparity_errors

LENSES = {"plumb_bob": (-0.2, 0.08, 1e-3, -1e-3, 0), "fisheye": (0.05, -0.02, 0.01, 0)}
TURNS = [cv2.Rodrigues(np.radians(angles))[0] for angles in ((1, -1.5, 0.8), (-1.2, 1, -1))]


def bundle(folder: Path, budget: str = "100ms", run: Path | None = None) -> Path:
    arch = extracted(folder / budget, latency=budget) / "arch.json"
    name = f"{run.name}-{budget}" if run else f"{budget}-fp32"
    return extracted(folder / name, arch=arch, size=SCORED_SIZE, run=run)


def raw_view(view: np.ndarray, matrix: np.ndarray, turn: np.ndarray, model: str) -> np.ndarray:
    """`view` through a turned and distorting lens, which sees only the middle of it."""
    pixels = np.indices(view.shape[:2], float)[::-1].reshape(2, -1).T[:, None]
    undistort = cv2.fisheye.undistortPoints if model == "fisheye" else cv2.undistortPoints
    lens = matrix @ np.diag([1.15, 1.15, 1])
    places = undistort(pixels, lens, np.array(LENSES[model]), R=turn.T, P=matrix)
    return cv2.remap(view, places.reshape(*view.shape[:2], 2).astype("f"), None, cv2.INTER_CUBIC)


def depth(folder: Path) -> None:
    scene = data() / "middeval3/trainingQ/Motorcycle"
    pair, calibration = find_pairs(scene)[0].read(), read_calibration(scene / "calib.txt")
    assert calibration
    rig = calibration.rig(pair.left.shape[:2])
    truth, rows = rig.depth(pair.disparity), {}
    found = nas3d.load(bundle(folder), "cpu", calib=scene / "calib.txt")(pair.left, pair.right)
    rows["calib.txt"] = [100 * np.nanmedian(np.abs(found.depth / truth - 1))]
    for model in LENSES:
        file = cv2.FileStorage(str(path := folder / f"{model}.yml"), cv2.FILE_STORAGE_WRITE)
        file.write("distortion_model", model)
        file.write("image_height", pair.left.shape[0])
        file.write("image_width", pair.left.shape[1])
        for camera, matrix in enumerate(rig.projections, start=1):
            file.write(f"M{camera}", matrix @ np.diag([1.15, 1.15, 1]))
            file.write(f"D{camera}", np.array(LENSES[model]))
        file.write("R", TURNS[1] @ TURNS[0].T)
        file.write("T", TURNS[1] @ (-rig.baseline_m, 0, 0))
        file.release()
        views = map(partial(raw_view, model=model), pair[:2], rig.projections, TURNS)
        found = nas3d.load(bundle(folder), "cpu", calib=path)(*views)
        # Every point goes back into the scene's own left camera, to meet the truth there.
        points = (
            found.rig.points(found.depth, np.isfinite(found.depth)) @ found.rig.turns[0] @ TURNS[0]
        )
        x, y = (points @ rig.projections[0].T / points[:, 2:])[:, :2].round().astype(int).T
        inside = (x >= 0) & (x < truth.shape[1]) & (y >= 0) & (y < len(truth))
        shares = points[inside, 2] / truth[y[inside], x[inside]]
        rows[f"raw, {model}"] = [100 * np.nanmedian(np.abs(shares - 1))]
    table(["Motorcycle", "Median depth error %"], rows)


def confidence(folder: Path) -> None:
    model, rows = nas3d.load(bundle(folder), "cpu", check=False), {}
    for name, pairs in stereo_sets().items():
        figures = []
        for pair in (files.read() for files in pairs):
            found, known = model(pair.left, pair.right), np.isfinite(pair.scored)
            bad, sure = np.abs(found.disparity - pair.scored)[known] > 2, found.confidence[known]
            kept, cloud = sure >= np.quantile(sure, 0.2), sure >= model.min_confidence
            figures.append([bad.mean(), bad[kept].mean(), cloud.mean(), bad[cloud].mean()])
        rows[name] = 100 * np.mean(figures, axis=0)
    table(["%", "Bad-2", "Without the least confident 20%", "In the cloud", "Their bad-2"], rows)


def calibration(folder: Path) -> None:
    """For each band of confidence, how many of its pixels are within 2 px."""
    bands, rows = np.array([0.2, 0.5, 0.8, 0.95]), {}
    pairs = [files.read() for own in stereo_sets().values() for files in own[:4]]
    for budget in ("40ms", "100ms", "400ms"):
        model, counts = matcher(bundle(folder, budget)), np.zeros((3, len(bands) + 1))
        for pair in pairs:
            found, known = model(pair.left, pair.right), np.isfinite(pair.scored)
            right, sure = abs(found.disparity - pair.scored)[known] <= 2, found.confidence[known]
            for row, weights in zip(counts, (None, sure, right), strict=True):
                row += np.bincount(np.digitize(sure, bands), weights, len(row))
        rows[f"{budget}, mean confidence"], rows[f"{budget}, right"] = 100 * counts[1:] / counts[0]
    table(["%", *(f"From {edge}" for edge in (0, *bands))], rows, 0)


def check(_: Path) -> None:
    caught: dict[str, list[bool]] = {}
    for files in find_pairs(data()):
        left, right = files.views()
        faults = {"good": (left, right), "swapped": (right, left)}
        for rows in (3, 6, 20):
            faults[f"{rows} rows down"] = left[rows:], right[:-rows]
            faults[f"{rows} rows up"] = left[:-rows], right[rows:]
        for name, views in faults.items():
            finding = check_views(views, 1, 192)
            caught.setdefault(name, []).append(bool(finding and (finding.fatal or finding.message)))
    table(["Pairs", "Flagged", "Of"], {name: [sum(x), len(x)] for name, x in caught.items()}, 0)


def drift(folder: Path) -> None:
    """Each pair as it is, and with its right view 3 rows lower."""
    model, rows = partial(nas3d.load, bundle(folder), "cpu"), {}
    for name, pairs in stereo_sets().items():
        figures = []
        for pair in (files.read() for files in pairs[:4]):
            lower = np.pad(pair.right[:-3], ((3, 0), (0, 0), (0, 0)), "edge")
            cases = ((pair.right, False), (pair.right, True), (lower, False), (lower, True))
            found = (model(check=check)(pair.left, right).disparity for right, check in cases)
            figures.append([disparity_errors(each, pair.scored)["bad2"] for each in found])
        rows[name] = np.mean(figures, axis=0)
    table(["Bad-2 %", "Aligned", "Checked", "3 rows out", "Corrected"], rows)


def adapt(folder: Path, truth: bool) -> None:
    pairs = find_pairs(data() / "kitti2015")
    for files in pairs[::2]:
        for file in filter(None, (files.left, files.right, files.truth)):
            (folder / "kitti" / file.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder / "kitti" / file.parent.name)
    run, rows = folder / ("adapted-truth" if truth else "adapted"), {}
    print(nas3d.adapt(folder / "kitti", run, truth=truth, minutes=10, threads=1, device="cpu"))
    for budget in ("40ms", "100ms"):
        before, after = (
            score_pairs([matcher(bundle(folder, budget, source))], pairs[1::2])[0]["bad2"]
            for source in (None, run)
        )
        rows[budget] = [before, after, 100 * (1 - after / before)]
    table([f"{run.name}, on the other eight", "Bad-2 before", "After", "Cut %"], rows)


if __name__ == "__main__":
    adaptations = {"adapt": partial(adapt, truth=False), "adapt-truth": partial(adapt, truth=True)}
    parts = {"depth": depth, "confidence": confidence, "check": check, "drift": drift}
    run_parts(__doc__, parts | {"calibration": calibration} | adaptations)
