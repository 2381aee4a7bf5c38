"""A test's metrics as tables and charts, and its result in sentences."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.calibration import calibration_curve
from sklearn.metrics import precision_recall_curve, roc_curve

from nas3d.ct import sentences
from nas3d.ct.metrics import NAMES, OF_ANY_CLASSES
from nas3d.ct.scored import Scored
from nas3d.metric_names import title_of
from nas3d.reports.section import Section

INTENDED_USE = "nas3d is a research tool, not a medical device."


def cell(metrics: Mapping[str, Any], name: str, sign: str = "") -> str:
    """A metric and its interval."""
    if (value := metrics[name]) is None:
        return "undefined"
    ends = metrics[f"{name}_ci"]
    return f"{value:{sign}.3f}" + (" ({:.3f} to {:.3f})".format(*ends) if ends else "")


def result_sentence(metrics: Mapping[str, Any], whom: str) -> str:
    """About the patients who are described as `whom`."""

    def said(name: str) -> str:
        return f"{title_of(name)} {sentences.with_interval(metrics[name], metrics[f'{name}_ci'])}"

    subject = f"For '{metrics['positive']}', on" if metrics["positive"] else "On"
    names = ("sensitivity", "specificity") if metrics["positive"] else ("balanced_accuracy",)
    text = f"{subject} {metrics['patients']} {whom}, the model has {said('auc')}, with "
    return " ".join([text + " and ".join(map(said, names)) + ".", *sentences.remarks(metrics)])


def metrics_section(title: str, scored: Scored, metrics: Mapping[str, Any]) -> Section:
    classes, positive = metrics["classes"], metrics["positive"]
    meaning = "Means over classes" if len(classes) > 2 else "No class is named as the positive one"
    meaning = f"'{positive}' is positive" if positive else meaning
    names = NAMES if positive or len(classes) > 2 else OF_ANY_CLASSES
    rows = [[title_of(name), cell(metrics, name)] for name in names]
    for name in () if positive else classes:
        recall = {"recall": metrics["recall"][name], "recall_ci": metrics["recall_ci"][name]}
        rows.append([f"recall of {name}", cell(recall, "recall")])
    confusion = [[f"truly {c}", *row] for c, row in zip(classes, metrics["confusion"], strict=True)]
    text = f"{metrics['n']} cases of {metrics['patients']} patients. {meaning}."
    tables = [
        [["Metric", "With its 95% interval"], *rows],
        [["Cases called", *classes], *confusion],
    ]
    section = Section(title, text, tables + _subgroups(metrics))
    section.points = [f"Some metrics are undefined, as {why}." for why in metrics["undefined"]]
    _draw(section, scored, metrics)
    return section


def _subgroups(metrics: Mapping[str, Any]) -> list[list[list[Any]]]:
    names = ["auc", *(["sensitivity", "specificity"] if metrics["positive"] else ["accuracy"])]
    rows = [
        [
            f"{column}: {group}",
            f"{own['patients']}{', too few' * own['too_few']}",
            *(cell(own, name) for name in names),
        ]
        for column, groups in metrics.get("subgroups", {}).items()
        for group, own in groups.items()
    ]
    return [[["Subgroup", "Patients", *map(title_of, names)], *rows]] if rows else []


def _draw(section: Section, scored: Scored, metrics: Mapping[str, Any]) -> None:
    cases, on = scored.cases, f"on the {metrics['n']} test cases"
    shown: Sequence[tuple[str, np.ndarray, np.ndarray]] = [
        (f"class {name}", cases.labels == index, cases.probabilities[:, index].clip(0, 1))
        for index, name in enumerate(scored.classes)
        if scored.positive in (None, name) and 0 < (cases.labels == index).mean() < 1
    ]
    with section.chart(f"ROC, {on}", "1 - specificity", "sensitivity") as axes:
        axes.plot((0, 1), (0, 1), ":", color="0.6")
        for name, truth, probabilities in shown:
            axes.plot(*roc_curve(truth, probabilities)[:2], label=name)
        if scored.positive and None not in (metrics["sensitivity"], metrics["specificity"]):
            point = 1 - metrics["specificity"], metrics["sensitivity"]
            axes.plot(*point, "o", color="C3", label="as the cases were called")
    with section.chart(f"Precision and recall, {on}", "sensitivity", "precision") as axes:
        axes.set_ylim(0, 1.03)
        for name, truth, probabilities in shown:
            axes.step(
                *precision_recall_curve(truth, probabilities)[1::-1], where="post", label=name
            )
    caption = f"Calibration, {on}. Each point is the cases in a tenth of the scale"
    with section.chart(
        f"{caption}; its area is their number", "probability", "observed share"
    ) as axes:
        axes.plot((0, 1), (0, 1), ":", color="0.6")
        for name, truth, probabilities in shown:
            observed, stated = calibration_curve(
                truth, probabilities, n_bins=10, strategy="uniform"
            )
            counts = np.bincount(np.searchsorted(np.linspace(0, 1, 11)[1:-1], probabilities))
            axes.scatter(stated, observed, 15 + 300 * counts[counts > 0] / len(truth), label=name)
