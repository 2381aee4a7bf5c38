"""The sections about a CT run or bundle."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from nas3d.artifacts.bundle import Bundle
from nas3d.artifacts.files import read_json
from nas3d.artifacts.run import COHORT, RESULT, Record
from nas3d.ct import sentences
from nas3d.ct.cohort.build import summary
from nas3d.ct.cohort.store import Cohort
from nas3d.ct.metrics import auc_difference
from nas3d.ct.model import CtModel
from nas3d.ct.predictions import tested
from nas3d.ct.reports.figures import INTENDED_USE, cell, metrics_section, result_sentence
from nas3d.ct.reports.maps import check_sentence, maps_section
from nas3d.ct.reports.shortcuts import Shortcuts, shortcut_sentence, shortcuts_table
from nas3d.ct.task import CtTask
from nas3d.errors import Nas3dError
from nas3d.reports.section import Section
from nas3d.train.task import Task


def sections(bundle: Path, task: Task | None, rivals: Sequence[Path]) -> list[Section]:
    model = CtModel(Bundle.open(bundle), "cpu", None)
    if not isinstance(task, CtTask):
        if rivals:
            raise Nas3dError("--compare is for CT runs")
        return [_bundle_answer(model)]
    run = task.run_folder
    cohort, result = Cohort.load(run / COHORT), read_json(run / RESULT, {}, sealed=True)
    shortcuts = cohort.findings or {"the label": cohort.shortcuts}
    answer, rest = Section("The result", leads=True), []
    for own in task.findings():
        name = f": {own.cohort.positive}" if cohort.findings else ""
        stored = result["findings"][own.cohort.positive] if cohort.findings else result
        if "test" in stored:
            # From the predictions, so that a run of any format gets today's metrics.
            scored = tested(run, own.finding)[1]
            metrics = scored.metrics()
            whom = "patients, each tested once" if "folds" in stored["test"] else "test patients"
            answer.points.append(result_sentence(metrics, whom))
            rest.append(metrics_section(f"Test metrics{name}", scored, metrics))
        if rivals:
            rest.append(_rivals_section(f"Other runs{name}", run, rivals, own.finding))
        rest.append(maps_section(f"Class activation maps{name}", model, own))
        if "search" in stored:
            rest.append(_search_section(f"Why this network{name}", stored["search"]))
    answer.points = answer.points or ["The cohort has no test scans, so the model is untested."]
    answer.points += [*_operating_point(model), shortcut_sentence(shortcuts), *_caveats(model)]
    return [answer, *rest, _cohort_section(cohort, shortcuts)]


def _caveats(model: CtModel) -> list[str]:
    source = "synthetic phantoms, not patients" if model.synthetic else "the study's own scans"
    return [f"The data is {source}.", INTENDED_USE]


def _operating_point(model: CtModel) -> list[str]:
    manifest = cast(Mapping[str, Any], model.manifest)
    point = manifest.get("findings", [manifest])[0].get("operating_point", {})
    return [f"The threshold was fixed on validation for a {k} of {x:g}." for k, x in point.items()]


def _bundle_answer(model: CtModel) -> Section:
    auc, classes = model.manifest["validation"].get("auc"), ", ".join(model.classes)
    on = model.manifest.get("validated_on", "its validation scans")
    points = [
        f"The model {'looks for' if model.has_findings else 'tells apart'} {classes}.",
        f"Its AUC is {sentences.with_interval(auc, None)} on {on}. Those scans chose the model, so "
        "that flatters it. A bundle holds no test result and no audit of shortcuts: they are in "
        "its run's report, and `nas3d evaluate --out` makes them for other scans.",
        *_operating_point(model),
        *(check_sentence(head) for head in model.heads if not model.has_findings),
    ]
    return Section("The result", points=points + _caveats(model), leads=True)


def _cohort_section(cohort: Cohort, shortcuts: Shortcuts) -> Section:
    facts = summary(cohort)
    text = (
        f"{facts['scans']} {'synthetic ' * cohort.synthetic}scans of {facts['patients']} patients "
        f"are used, and {len(cohort.left_out)} items were left out; accounts.csv says why."
    )
    splits: list[list[Any]] = [[split, *own.values()] for split, own in facts["splits"].items()]
    tables = [[["Scans", *cohort.classes], *splits], shortcuts_table(shortcuts)]
    return Section("The cohort", text, tables)


def _search_section(title: str, verdicts: Sequence[Mapping[str, Any]]) -> Section:
    header = ["Fold", "Family", "Window", "Voxels", "Networks", "Steps", "Held-out patients"]
    rows: list[list[Any]] = [[*header, "AUC", "Log loss", "Weight in the ensemble"]]
    for fold, verdict in enumerate(verdicts, start=1):
        for own in verdict["candidates"]:
            row = [
                fold,
                sentences.FAMILY_TITLES[own["family"]],
                own["window"],
                sentences.voxel(own),
            ]
            row += [len(own["networks"]), own["steps"], own["patients"]]
            row.append("undefined" if own["auc"] is None else f"{own['auc']:.3f}")
            loss = f"{own['log_loss']:.3f}±{own['log_loss_error']:.3f}"
            rows.append([*row, loss, f"{own['weight']:.2f}"])
    table = rows if len(verdicts) > 1 else [row[1:] for row in rows]
    return Section(title, " ".join(sentences.choice(verdicts)), [table])


def _rivals_section(title: str, run: Path, others: Sequence[Path], finding: int) -> Section:
    rows: list[list[Any]] = [
        ["Space", "Strategy", "Parameters", "Latency (ms)", "Test AUC", "This run's AUC less it"]
    ]
    scans, ours = tested(run, finding)
    for other in (run, *others):
        record, result = Record.load(other), read_json(other / RESULT, {}, sealed=True)
        names = [list(Cohort.load(each / COHORT).findings) for each in (run, other)]
        their_scans, theirs = tested(other, finding) if names[0] == names[1] else ([], ours)
        if their_scans != scans:
            raise Nas3dError(
                f"{other} was tested on other scans or labels than {run}, so they do not compare"
            )
        gap, ends = auc_difference(ours.cases, theirs.cases)
        described = record.space["name"], record.config["strategy"], f"{result['params']:,}"
        difference = "" if other is run else cell({"gap": gap, "gap_ci": ends}, "gap", "+")
        auc = cell(theirs.metrics(), "auc")
        rows.append([*described, result["latency"]["median_ms"], auc, difference])
    text = "An interval of the difference that holds 0 means no detectable difference."
    return Section(title, text, [rows])
