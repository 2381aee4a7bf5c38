"""A CT study's results in plain sentences, for the terminal and the report alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

FAMILY_TITLES = {
    "whole": "the whole-volume network",
    "local": "the local network",
    "slices": "pretrained slice features",
    "focal": "the focal head on slice features",
}


def with_interval(value: float | None, ends: Sequence[float] | None, sign: str = "") -> str:
    if value is None:
        return "undefined"
    return f"{value:{sign}.2f}" + (" (95% interval {:.2f} to {:.2f})".format(*ends) if ends else "")


def remarks(metrics: Mapping[str, Any]) -> list[str]:
    """What a reader of a test's metrics must not miss."""
    said = []
    if metrics["auc_ci"] and metrics["auc_ci"][0] <= 0.5:
        said.append("This test does not show the model to be better than chance.")
    if metrics.get("too_few"):
        said.append("Too few patients: a class has under 10, so these metrics say little.")
    if (baseline := metrics.get("baseline")) and baseline["difference_ci"]:
        low, high = baseline["difference_ci"]
        verdict = "better" if low > 0 else "worse" if high < 0 else "not detectably different"
        said.append(
            f"From {', '.join(baseline['columns'])} alone, the AUC is {baseline['auc']:.2f}. The "
            f"model is {verdict}: {with_interval(baseline['difference'], (low, high), '+')}."
        )
    if maps := metrics.get("maps"):
        share = with_interval(maps["peak_at_lesion"], maps["peak_at_lesion_ci"])
        said.append(
            f"Of {maps['scans']} marked scans, the share whose map peaks at a lesion is {share}."
        )
    return said


def voxel(candidate: Mapping[str, Any]) -> str:
    unit = "mm" if candidate["unit"] == "mm" else "of the scans' own"
    return " x ".join(f"{side:.2g}" for side in candidate["voxel"]) + f" {unit}"


def _named(candidate: Mapping[str, Any]) -> str:
    title = FAMILY_TITLES[candidate["family"]]
    return f"{title} ({candidate['window']} window, voxels of {voxel(candidate)})"


def choice(verdicts: Sequence[Mapping[str, Any]]) -> list[str]:
    """Which family won and why, from the verdict of each fold."""
    wins = Counter(verdict["candidates"][0]["family"] for verdict in verdicts)
    family, count = wins.most_common(1)[0]
    verdict = next(v for v in verdicts if v["candidates"][0]["family"] == family)
    best, *others = verdict["candidates"]
    folds = f" in {count} of {len(verdicts)} folds" if len(verdicts) > 1 else ""
    rivals = ", ".join(f"{c['log_loss']:.2f} for {_named(c)}" for c in others[:2])
    said = [
        f"The winner{folds} is {_named(best)}. {'In the first of them, its' if folds else 'Its'} "
        f"log loss on {best['patients']} held-out patients is {best['log_loss']:.2f}"
        + (f", against {rivals}." if rivals else ".")
    ]
    if others and min(c["log_loss"] for c in others) < best["log_loss"]:
        said.append("A lower loss lost because it was less certain: its standard error is added.")
    kept = Counter(c["family"] for v in verdicts for c in v["candidates"] if c["weight"])
    if (networks := sum(len(v["votes"]) for v in verdicts)) > 1:
        families = " and ".join(FAMILY_TITLES[name] for name in kept)
        said.append(f"The bundle averages {networks} networks: {families}.")
    tried = {c["family"] for v in verdicts for c in v["candidates"]}
    skipped = {
        name: why for v in verdicts for name, why in v["skipped"].items() if name not in tried
    }
    return said + [f"Not tried: {FAMILY_TITLES[name]}, as {why}." for name, why in skipped.items()]
