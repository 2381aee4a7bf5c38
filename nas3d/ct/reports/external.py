"""The report of `evaluate`, on a set that the model has not met."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from nas3d.ct.model import CtModel
from nas3d.ct.reports.figures import INTENDED_USE, metrics_section, result_sentence
from nas3d.ct.reports.shortcuts import shortcut_sentence, shortcuts_table
from nas3d.ct.scored import Scored
from nas3d.reports.html import render
from nas3d.reports.section import Section


def external_page(
    model: CtModel,
    studies: Sequence[Scored],
    metrics: Sequence[Mapping[str, Any]],
    seen: int,
    unusable: int,
) -> str:
    shortcuts = {own["positive"] or "the label": own["shortcuts"] for own in metrics}
    points = [result_sentence(own, "patients that it has never met") for own in metrics]
    points += [
        f"Left out: {seen} scans of patients that it was trained or chosen on, and {unusable} "
        "unusable items.",
        shortcut_sentence(shortcuts),
        f"The model learnt from {'synthetic phantoms' if model.synthetic else 'real scans'}.",
        INTENDED_USE,
    ]
    sections = [Section("The result", points=points, leads=True)]
    for study, own in zip(studies, metrics, strict=True):
        title = f"Test metrics: {study.positive}" if model.has_findings else "Test metrics"
        sections.append(metrics_section(title, study, own))
    sections.append(Section("Shortcuts", tables=[shortcuts_table(shortcuts)]))
    return render("CT", sections)
