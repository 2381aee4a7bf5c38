"""The sections about a run: its frontier, its curves, and its architecture probabilities."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from scipy.ndimage import uniform_filter1d
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nas3d.artifacts.files import read_json
from nas3d.artifacts.run import RESULT, RETRAINED, SEARCH, VERDICT, read_scores
from nas3d.extraction.subnets import Subnets
from nas3d.metric_names import title_of
from nas3d.reports.section import Section
from nas3d.space import Arch
from nas3d.train.candidates import Phases
from nas3d.train.finished import TrainedRun

Curves = dict[str, np.ndarray]  # steps and values, by name
_SHOWN_CHOICES = 12


def frontier(run: TrainedRun, chosen: Arch) -> Section:
    results = [
        *sorted(run.folder.glob(f"candidate-*/{RESULT}")),
        *run.folder.glob(f"{RETRAINED}*/{RESULT}"),
    ]
    scores = read_scores(run.folder) or [Phases.score(path.parent) for path in results]
    if not scores:
        return Section("The frontier")
    subnets, objective = Subnets(run.task, run.space), run.task.objective
    points = np.array(
        sorted((subnets.cost(s["arch"])["macs"] / 1e9, s["figures"][objective]) for s in scores)
    )
    best = points[points[:, 1] <= np.minimum.accumulate(points[:, 1])]
    text = ""
    if results:
        text = (
            f"The candidate with the least validation {title_of(objective)} after brief training "
            "won, and was trained again in full. The search's probabilities only proposed them."
        )
    if not results and not run.record.plan["scored_subnets"]:
        text = "These scores are the starting run's, on its validation data."
    section = Section("The frontier", text)
    if results:
        rows = [
            [
                path.parent.name.replace("-", " ")
                if "candidate" in path.parent.name
                else "in full",
                f"{subnets.cost(score['arch'])['params']:,}",
                f"{score['figures'][objective]:.3f}",
                "yes" * (run.space.active(score["arch"]) == run.space.active(chosen)),
            ]
            for path, score in zip(results, scores, strict=True)
        ]
        section.tables.append([["Network", "Parameters", title_of(objective), "Chosen"], *rows])
    caption = f"{len(points)} networks, on the run's validation data"
    with section.chart(caption, "GMAC", title_of(objective), "x") as axes:
        axes.scatter(*points.T, s=12, color="0.6")
        axes.step(*best.T, "o-", where="post", markersize=4, label="the best for its cost")
        axes.axvline(subnets.cost(chosen)["macs"] / 1e9, color="C3", label="the network shown")
    return section


def curves(run: TrainedRun) -> Section:
    section, folders = Section("Training"), [run.folder, *sorted(run.folder.glob(f"{RETRAINED}*"))]
    if (run.folder / VERDICT).exists():
        verdict, metric = read_json(run.folder / VERDICT, {"kept": str}), run.task.objective
        kept = "trained" if verdict["kept"] == "trained" else "starting"
        section.text = f"It started from another run. The {kept} weights are kept."
        rows = [
            [name, *(f"{verdict[side][name][metric]:.3g}" for side in ("before", "after"))]
            for name in verdict["before"]
        ]
        section.tables.append([[f"Held-out {title_of(metric)}", "Before", "After"], *rows])
    for logged in filter(None, map(_logged, folders)):
        with section.chart("Training loss", "step", "loss") as axes:
            steps, losses = logged["train/loss"]
            axes.plot(steps, losses, linewidth=0.5, color="0.8")
            axes.plot(steps, uniform_filter1d(losses, 1 + len(losses) // 20), label="running mean")
        prefix = f"validation/{run.task.objective}/"
        with section.chart("On validation data", "step", title_of(run.task.objective)) as axes:
            for name in (name for name in logged if name.startswith(prefix)):
                axes.plot(*logged[name], "o-", label=name.removeprefix(prefix))
    return section


def probabilities(run: TrainedRun, chosen: Arch) -> Section:
    used = run.space.active(chosen)
    section, search = Section("How the architecture probabilities moved"), run.folder / SEARCH
    logged = _logged(search / str(chosen.get("family", "")) / SEARCH) or _logged(search)
    tracks = {
        name: [logged[f"choices/{name}/{option}"] for option in options]
        for name, options in run.space.choices.items()
        if logged and name in used
    }
    tracks = {name: own for name, own in tracks.items() if max(np.ptp(t[1]) for t in own) > 1e-6}
    for name in sorted(tracks, key=lambda n: -max(np.ptp(t[1]) for t in tracks[n]))[
        :_SHOWN_CHOICES
    ]:
        with section.chart(name, "step", "probability") as axes:
            labels = map(str, run.space.choices[name])
            axes.stackplot(
                tracks[name][0][0], *(t[1] for t in tracks[name]), labels=labels, alpha=0.6
            )
    return section


def _logged(folder: Path) -> Curves:
    if not (folder / "tensorboard").is_dir():
        return {}
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    names = events.Tags()["scalars"]
    found = {n: np.array([(e.step, e.value) for e in events.Scalars(n)]).T for n in names}
    return found if "train/loss" in found else {}
