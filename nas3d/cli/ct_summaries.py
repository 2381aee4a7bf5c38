"""The CT commands' results, for a person."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from nas3d.cli import wording
from nas3d.ct import sentences

if TYPE_CHECKING:
    from nas3d.ct.cam.explain import CamResult, CamsResult
    from nas3d.ct.cohort.build import Summary
    from nas3d.ct.evaluation import ScansResult


def classification(metrics: Mapping[str, Any]) -> list[str]:
    """`ClassMetrics`, and the `FoldSummary` if there were folds."""
    classes, positive = metrics["classes"], metrics["positive"]
    names = ["auc", "accuracy", "balanced_accuracy"]
    meaning = "no class is named positive"
    if positive or len(classes) > 2:
        names += ["sensitivity", "specificity", "precision", "npv", "f1", "pr_auc"]
        meaning = f"'{positive}' is positive" if positive else "class means"
    lines = [f"{metrics['n']} cases of {metrics['patients']} patients; {meaning}"]
    names += ["brier", "calibration_slope"]
    lines += wording.estimates(metrics, [name for name in names if name in metrics])
    for name, recall in ({} if positive else metrics.get("recall", {})).items():
        lines.append(wording.estimate(f"recall of {name}", recall, metrics["recall_ci"][name]))
    for name, row in zip(classes, metrics["confusion"], strict=True):
        called = ", ".join(f"{n} {c}" for n, c in zip(row, classes, strict=True))
        lines.append(f"  true {name}: called {called}")
    if metrics.get("auc_mean") is not None:
        count = f"{metrics['folds_with_auc']} of {len(metrics['folds'])}"
        lines.append(f"  mean AUC {metrics['auc_mean']:.3f} over {count} folds")
    lines += [f"  Some metrics are undefined, as {why}" for why in metrics["undefined"]]
    return lines + [f"  {sentence}" for sentence in sentences.remarks(metrics)]


def study(result: Mapping[str, Any]) -> list[str]:
    """A search's choice and test, or each finding's."""
    lines = []
    for name, own in result.get("findings", {"": result}).items():
        lines += [f"\n{name}"] if name else []
        lines += sentences.choice(own["search"]) if "search" in own else []
        lines += ["Test: " + "\n".join(classification(own["test"]))] if "test" in own else []
    return lines


def evaluate(result: ScansResult) -> list[str]:
    seen, unusable = result["left_out_as_seen"], len(result["left_out"])
    left_out = f"Left out: {seen} that the model saw, {unusable} unusable"
    lines = []
    for name, own in result.get("findings", {"": result}).items():
        lines += [*([name] if name else []), *classification(own)]
    wrote = [f"Wrote {result['out']}: predictions.csv and report.html"] if "out" in result else []
    return [*lines, left_out, *wrote, *wording.synthetic(result)]


def cohort(result: Summary, folder: Path) -> str:
    lines = [
        f"{result['scans']} scans of {result['patients']} patients; {len(result['left_out'])} "
        f"items left out. {folder / 'accounts.csv'} lists each."
    ]
    if series := result.get("series"):
        lines.append(f"Where a study has several series, '{series[0]}' is used.")
    for split, counts in result["splits"].items():
        lines.append(f"  {split:6}" + ", ".join(f"{n} {name}" for name, n in counts.items()))
    aucs = [
        f"{k.replace('_', ' ')} {v:.2f}" for k, v in result["shortcuts"].items() if v is not None
    ]
    if findings := result.get("findings"):
        lines.append("Scans with " + ", ".join(f"{name}: {n}" for name, n in findings.items()))
    lines += [f"AUC without a model, from {', '.join(aucs)}"] if aucs else []
    return "\n".join([*lines, *wording.synthetic(result)])


def cam(result: CamResult | CamsResult) -> str:
    if "scans" in result:
        return (
            f"Wrote the maps of {len(cast('CamsResult', result)['scans'])} scans to {result['out']}"
        )
    cells, sides = (" x ".join(map(str, x)) for x in (result["map_cells"], result["cell_size"]))
    return "\n".join(
        [
            f"Predicted {result['prediction']}. Evidence for {result.get('class')} is in "
            f"{Path(result['out'], 'cam.nii.gz')} and three pictures.",
            f"The {result['method']} map has {cells} cells of {sides} {result['cell_unit']}; "
            "anything finer is interpolation.",
            *wording.synthetic(result),
        ]
    )
