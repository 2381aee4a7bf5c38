"""A CT run's cohort, test figures, rivals and maps. Of patients, only counts and pixels appear."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_curve

from nas3d.artifacts.cohort import Cohort
from nas3d.artifacts.files import read_json
from nas3d.artifacts.run import COHORT, RESULT, Record
from nas3d.datasets.cohorts import SHORTCUT_AUC, summary
from nas3d.errors import Nas3dError
from nas3d.reports.figures import Section, picture_address
from nas3d.runtime.cam import class_evidence, colours, normalised
from nas3d.runtime.class_metrics import interval
from nas3d.runtime.ct import CtModel, softmax
from nas3d.runtime.preprocessing import resample
from nas3d.tasks.ct_predictions import tested_cases

_FIGURES = ("auc", "accuracy", "balanced_accuracy", "sensitivity", "specificity", "precision", "f1")
_VIEWED_PX = 256
_VIEWED_CASES = 4


def _with_interval(value: float | None, ends: Sequence[float] | None, sign: str = "") -> str:
    if value is None or not np.isfinite(value):
        return "undefined"
    return f"{value:{sign}.3f}" + (" ({:.3f} to {:.3f})".format(*ends) if ends else "")


def cohort_section(run: Path) -> Section:
    made = Cohort.load(run / COHORT)
    facts = summary(made)
    text = (
        f"{facts['scans']} {'synthetic ' * made.synthetic}scans of {facts['patients']} patients "
        f"are used, and {len(made.left_out)} items were left out; accounts.csv says why."
    )
    splits = [[split, *counts.values()] for split, counts in facts["splits"].items()]
    audit = [
        [
            name.replace("_", " "),
            _with_interval(auc, None),
            "a shortcut" * ((auc or 0) >= SHORTCUT_AUC),
        ]
        for name, auc in made.shortcuts.items()
    ]
    tables = [[["Scans", *made.classes], *splits], [["Without a model", "AUC", ""], *audit]]
    return Section("The cohort", text, tables)


def test_section(run: Path) -> Section:
    if (test := read_json(run / RESULT, {}, sealed=True).get("test")) is None:
        return Section("Test figures", "The cohort has no test scans.")
    cases, classes = tested_cases(run)[1], test["classes"]
    meaning = f"'{test['positive']}' is positive" if test["positive"] else "Means over classes"
    figures = [[n.replace("_", " "), _with_interval(test[n], test[f"{n}_ci"])] for n in _FIGURES]
    confusion = [
        [f"true {name}", *row] for name, row in zip(classes, test["confusion"], strict=True)
    ]
    section = Section(
        "Test figures",
        f"{test['n']} cases of {test['patients']} patients. {meaning}.",
        [[["Figure", "With its 95% interval"], *figures], [["Called", *classes], *confusion]],
    )
    shown = [
        (f"class {classes[index]}", cases.labels == index, cases.chances[:, index].clip(0, 1))
        for index in range(len(classes) == 2, len(classes))
        if 0 < (cases.labels == index).mean() < 1
    ]
    with section.chart("ROC", "1 - specificity", "sensitivity") as axes:
        axes.plot((0, 1), (0, 1), ":", color="0.6")
        for name, truth, chances in shown:
            axes.plot(*roc_curve(truth, chances)[:2], label=name)
    caption = "Calibration. Probabilities assume that all classes are equally common"
    with section.chart(caption, "probability", "observed share") as axes:
        axes.plot((0, 1), (0, 1), ":", color="0.6")
        for name, truth, chances in shown:
            axes.plot(
                *calibration_curve(truth, chances, strategy="quantile")[::-1], "o-", label=name
            )
    return section


def rivals_section(run: Path, others: Sequence[Path]) -> Section:
    rows: list[list[Any]] = [
        ["Space", "Strategy", "Parameters", "ms", "AUC", "This run's AUC less it"]
    ]
    scans, ours = tested_cases(run)
    for other in (run, *others):
        record, result = Record.load(other), read_json(other / RESULT, {"test": dict}, sealed=True)
        their_scans, theirs = tested_cases(other)
        if their_scans != scans:
            raise Nas3dError(
                f"{other} was tested on other scans than {run}, so they do not compare"
            )
        gap = ours.point()["auc"] - theirs.point()["auc"]
        ends = interval(ours.resampled()["auc"] - theirs.resampled()["auc"])
        described = record.space["name"], record.config["strategy"], f"{result['params']:,}"
        auc = _with_interval(result["test"]["auc"], result["test"]["auc_ci"])
        difference = "" if other is run else _with_interval(gap, ends, "+")
        rows.append([*described, result["latency"]["median_ms"], auc, difference])
    text = "An interval of the difference that holds 0 means no detectable difference."
    return Section("Baselines", text, [rows])


def maps_section(model: CtModel, run: Path | None) -> Section:
    """Validation scans, as the network sees them. A bundle alone has only its synthetic input."""
    cases = {"The bundle's synthetic check input": model.bundle.check()["volume"][0, 0]}
    if run is not None:
        made = Cohort.load(run / COHORT)
        held = [i for i, scan in enumerate(made.scans) if scan["split"] == "val"]
        by_class = [[i for i in held if made.scans[i]["label"] == c] for c in made.classes[::-1]]
        picked = [own[n] for n in range(2) for own in by_class if n < len(own)][:_VIEWED_CASES]
        volumes = made.volumes(run / COHORT, picked).astype(np.float32)
        cases = {
            f"Validation case {n + 1}, truly {made.scans[i]['label']}": volumes[n]
            for n, i in enumerate(picked)
        }
    section = Section("Class activation maps")
    for title, volume in cases.items():
        outputs = model.runner({"volume": volume[None, None]})
        chances = softmax(outputs["logits"][0])
        index = 1 if len(chances) == 2 else int(chances.argmax())
        coarse = class_evidence(outputs["cam"][0], index)
        stretches = [
            cv2.resize(np.eye(n, dtype="f"), (n, m))
            for n, m in zip(coarse.shape, volume.shape, strict=True)
        ]
        heat = normalised(resample(coarse, stretches))[..., None]
        overlay = 255 * volume.clip(0, 1)[..., None] * (1 - 0.55 * heat)
        overlay = overlay + 0.55 * heat * np.stack([colours(plane) for plane in heat])
        zoom = _VIEWED_PX / max(volume.shape[1:])
        slices = [cv2.resize(plane.astype(np.uint8), None, fx=zoom, fy=zoom) for plane in overlay]
        section.viewers.append(
            {
                "caption": f"{title}: evidence for {model.classes[index]} (p {chances[index]:.2f})",
                "slices": list(map(picture_address, slices)),
                "start": int(heat.max((1, 2, 3)).argmax()),
            }
        )
        cells = " x ".join(map(str, coarse.shape))
        section.text = f"Scroll through the slices. A map has {cells} cells; the rest is smoothing."
    return section
