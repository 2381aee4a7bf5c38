"""How well facts other than the picture predict each label."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nas3d.ct.cohort.shortcuts import SHORTCUT_AUC

Shortcuts = Mapping[str, Mapping[str, float | None]]  # by label, then by fact


def shortcut_sentence(shortcuts: Shortcuts) -> str:
    found = [
        f"{fact.replace('_', ' ')} alone predicts {label} with AUC {auc:.2f}"
        for label, aucs in shortcuts.items()
        for fact, auc in aucs.items()
        if auc is not None and auc >= SHORTCUT_AUC
    ]
    if found:
        return f"A shortcut was found, which the model may have learnt instead: {'; '.join(found)}."
    if all(auc is None for aucs in shortcuts.values() for auc in aucs.values()):
        return "There are too few patients to look for shortcuts."
    return "No shortcut was found in how the scans were made, or in the sheet's other columns."


def shortcuts_table(shortcuts: Shortcuts) -> list[list[Any]]:
    def cell(auc: float | None) -> str:
        return "undefined" if auc is None else f"{auc:.3f}" + ", a shortcut" * (auc >= SHORTCUT_AUC)

    facts = dict.fromkeys(fact for aucs in shortcuts.values() for fact in aucs)
    rows = [[f.replace("_", " "), *(cell(own.get(f)) for own in shortcuts.values())] for f in facts]
    return [["Without a model", *(f"AUC for {label}" for label in shortcuts)], *rows]
