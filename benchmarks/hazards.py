"""What mean error hides, for docs/benchmarks.md. It needs the extractions of stereo.py in FOLDER.

NAS3D_DATA=DATA python benchmarks/hazards.py FOLDER [PART ...]
"""

from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
from common import BUDGETS, SCORED_SIZE, extracted, matcher, run_parts, stereo_sets, table

from nas3d.stereo.datasets.pairs import Pair
from nas3d.stereo.evaluation import Matcher
from nas3d.stereo.metrics import disparity_errors, thin_structures
from nas3d.stereo.scenes.obstacles import Bars
from nas3d.stereo.sgbm import Sgbm

SIZE = (480, 640)
COLUMNS = ("pole3", "pole6", "pole14", "thin", "blank", "clipped", "gross", "trusted")


def backgrounds() -> list[Pair]:
    window = np.s_[: SIZE[0], : SIZE[1]]
    pairs = [files.read() for own in stereo_sets().values() for files in own[:4]]
    return [Pair(pair.left[window], pair.right[window], pair.scored[window]) for pair in pairs]


def behind_a_pole(rng: np.random.Generator, pair: Pair, width: int) -> Pair:
    """A dark or a light pole, 8 to 25 px nearer than the scene. Only it has truth."""
    rows, columns = pair.disparity.shape
    disparity = min(np.nanpercentile(pair.disparity, 99) + rng.uniform(8, 25), 182)
    pole = Bars(rng.uniform(0.55, 0.8) * columns, rows / 2, width, 4 * rows, rng.normal(0, 0.08))
    across, down = np.arange(columns) - pole.x, np.arange(rows)[:, None] - pole.y
    paint = rng.choice((25, 225)) + rng.normal(0, 8, 3)
    covers = [pole.cover(across + shift, down)[..., None] for shift in (0, disparity)]
    left, right = (
        cv2.convertScaleAbs(view * (1 - cover) + (paint + rng.normal(0, 1.5, view.shape)) * cover)
        for view, cover in zip(pair[:2], covers, strict=True)
    )
    return Pair(left, right, np.where(covers[0][..., 0] > 0.5, disparity, np.nan))


def measured(match: Matcher, pairs: list[Pair]) -> list[float]:
    rng, shares, thin = np.random.default_rng(0), defaultdict(list), []
    for pair in pairs:
        for width in (3, 6, 14):
            found = match(*(posted := behind_a_pole(rng, pair, width))[:2])
            right = found.trusted & (abs(found.disparity - posted.disparity) <= 2)
            shares[f"pole{width}"].append(right[np.isfinite(posted.disparity)].mean())
        known = np.isfinite(pair.disparity)
        for name, gain in (("clipped", 5), ("gross", 1)):
            found = match(*(cv2.convertScaleAbs(view, alpha=gain) for view in pair[:2]))
            error = abs(found.disparity - pair.disparity)
            shares[name].append((found.trusted & (error > 8))[known].mean())
        shares["trusted"].append(found.trusted[known].mean())
        if known.mean() > 0.5:
            thin += (found.trusted & (error <= 2))[thin_structures(pair.disparity)].tolist()
    blanks = (np.full((*SIZE, 3), grey, np.uint8) for grey in (0, 128, 255))
    shares["thin"], shares["blank"] = thin, [max(match(x, x).trusted.mean() for x in blanks)]
    return [100 * float(np.mean(shares[name])) for name in COLUMNS]


def hazards(folder: Path) -> None:
    pairs, matchers = backgrounds(), dict[str, Matcher](SGBM=Sgbm())
    for name in BUDGETS:
        matchers[name] = matcher(extracted(folder / f"{name}-vga", like=folder / name, size=SIZE))
    table(["%", *COLUMNS], {name: measured(match, pairs) for name, match in matchers.items()}, 1)


def dimmed(rng: np.random.Generator, view: np.ndarray) -> np.ndarray:
    """At a quarter of the brightness, with noise of 1.5 grey levels."""
    return (view / 4 + rng.normal(0, 1.5, view.shape)).round().clip(0, 255).astype(np.uint8)


def dim(folder: Path) -> None:
    """The indoor pairs stand in for dim rooms, of which there is no set with truth here."""
    rng, sets, rows = np.random.default_rng(0), stereo_sets(), {}
    pairs = [files.read() for files in sets["Middlebury"] + sets["MiddEval3"]]
    cases = [(dimmed(rng, pair.left), dimmed(rng, pair.right), pair.scored) for pair in pairs]
    matchers = dict[str, Matcher](SGBM=Sgbm())
    for name in BUDGETS:
        large = extracted(folder / f"{name}-large", like=folder / name, size=SCORED_SIZE)
        matchers[name] = matcher(large)
    for name, match in matchers.items():
        found = [disparity_errors(match(*views).disparity, truth) for *views, truth in cases]
        rows[name] = [np.mean([errors["bad2"] for errors in found])]
    table(["Dimmed", "Bad-2 %"], rows, 1)


if __name__ == "__main__":
    run_parts(__doc__, {"hazards": hazards, "dim": dim})
