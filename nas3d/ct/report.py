"""A CT run's cohort, test metrics, rivals and maps. Of patients, only counts and pixels appear."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_curve

from nas3d.artifacts.bundle import Bundle
from nas3d.artifacts.files import read_json
from nas3d.artifacts.run import COHORT, RESULT, Record
from nas3d.ct.cam.maps import overlaid, strength
from nas3d.ct.cam.occlusion import faithful_map
from nas3d.ct.cohort.build import SHORTCUT_AUC, summary
from nas3d.ct.cohort.store import Cohort
from nas3d.ct.metrics import NAMES, auc_difference, class_metrics
from nas3d.ct.model import CtModel
from nas3d.ct.predictions import tested_cases
from nas3d.errors import Nas3dError
from nas3d.reports.section import Section, Viewer, picture_address
from nas3d.train.task import Task

_VIEWED_PX = 256
_VIEWED_CASES = 4


def sections(bundle: Path, task: Task | None, rivals: Sequence[Path]) -> list[Section]:
    model = CtModel(Bundle.open(bundle), "cpu", None)
    use = Section("Intended use", "A research tool, not a medical device.")
    if task is None or (run := task.folder) is None:
        if rivals:
            raise Nas3dError("--compare is for CT runs")
        return [maps_section(model, None), use]
    compared = [rivals_section(run, rivals)] if rivals else []
    return [test_section(run), *compared, cohort_section(run), maps_section(model, run), use]


def _tested(run: Path) -> Mapping[str, Any]:
    """From the predictions, so that a run of any format gets today's intervals."""
    made = Cohort.load(run / COHORT)
    return class_metrics(tested_cases(run)[1], made.classes, made.positive)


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
    splits: list[list[Any]] = [
        [split, *counts.values()] for split, counts in facts["splits"].items()
    ]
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
    if (stored := read_json(run / RESULT, {}, sealed=True).get("test")) is None:
        return Section("Test metrics", "The cohort has no test scans.")
    cases, test = tested_cases(run)[1], _tested(run)
    classes, positive = test["classes"], test["positive"]
    meaning = "Means over classes" if len(classes) > 2 else "No class is named as the positive one"
    meaning = f"'{positive}' is positive" if positive else meaning
    metrics = [
        [name.replace("_", " "), _with_interval(test[name], test[f"{name}_ci"])]
        for name in (NAMES if positive or len(classes) > 2 else NAMES[:3])
    ]
    metrics += [
        [f"recall of {name}", _with_interval(test["recall"][name], test["recall_ci"][name])]
        for name in classes
    ]
    confusion = [
        [f"true {name}", *row] for name, row in zip(classes, test["confusion"], strict=True)
    ]
    section = Section(
        "Test figures",
        f"{test['n']} cases of {test['patients']} patients. {meaning}.",
        [[["Figure", "With its 95% interval"], *metrics], [["Called", *classes], *confusion]],
    )
    shown = [
        (f"class {classes[index]}", cases.labels == index, cases.probabilities[:, index].clip(0, 1))
        for index, name in enumerate(classes)
        if positive in (None, name) and 0 < (cases.labels == index).mean() < 1
    ]
    with section.chart("ROC", "1 - specificity", "sensitivity") as axes:
        axes.plot((0, 1), (0, 1), ":", color="0.6")
        for name, truth, probabilities in shown:
            axes.plot(*roc_curve(truth, probabilities)[:2], label=name)
    assumed = "the cohort's prevalence" if "thresholds" in stored else "equally common classes"
    caption = f"Calibration. Probabilities are for {assumed}"
    with section.chart(caption, "probability", "observed share") as axes:
        axes.plot((0, 1), (0, 1), ":", color="0.6")
        for name, truth, probabilities in shown:
            axes.plot(
                *calibration_curve(truth, probabilities, strategy="quantile")[::-1],
                "o-",
                label=name,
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
        gap, ends = auc_difference(ours, theirs)
        described = record.space["name"], record.config["strategy"], f"{result['params']:,}"
        auc = _with_interval((test := _tested(other))["auc"], test["auc_ci"])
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
        probabilities = model.calibration.probabilities(outputs["logits"][0])
        name = (
            model.positive or model.classes[np.argmax(probabilities / model.calibration.thresholds)]
        )
        coarse = faithful_map(model, volume, index := model.classes.index(name))
        heat = strength(
            model, coarse.geometry.spread(coarse.cells, list(map(np.arange, volume.shape)))
        )
        zoom = _VIEWED_PX / max(volume.shape[1:])
        slices = [
            picture_address(cv2.resize(overlaid(grey, warmth), None, fx=zoom, fy=zoom))
            for grey, warmth in zip(volume.clip(0, 1), heat, strict=True)
        ]
        caption = f"{title}: evidence for {name}, by {coarse.method} (p {probabilities[index]:.2f})"
        section.viewers.append(Viewer(caption, slices, int(heat.max((1, 2)).argmax())))
        cells = " x ".join(map(str, coarse.cells.shape))
        section.text = f"Scroll through the slices. A map has {cells} cells; the rest is smoothing."
    return section
