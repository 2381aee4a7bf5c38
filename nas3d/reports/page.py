"""`nas3d.report`."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import jinja2

from nas3d import __version__
from nas3d.artifacts.bundle import ARCH, MANIFEST, Bundle
from nas3d.artifacts.files import check_free, read_json, write_atomically
from nas3d.artifacts.run import BUNDLE, RECORD, read_scores
from nas3d.errors import Nas3dError
from nas3d.extraction.extractor import extract
from nas3d.reports import network, training
from nas3d.reports.figures import Section
from nas3d.runtime.loading import load
from nas3d.train.finished import TrainedRun


def report(
    source: str | Path,
    out: str | Path,
    *,
    compare: Sequence[str | Path] = (),
    space: str | None = None,
    overwrite: bool = False,
) -> dict[str, str]:
    """Write one page about a run or a bundle. `compare` names CT runs on the same cohort."""
    folder, page = Path(source), Path(out)
    if page.is_dir():
        raise Nas3dError(f"{page} is a folder: name a file, such as report.html")
    check_free(page.parent, [page.name], overwrite)
    if not (folder / RECORD).exists() and not (folder / MANIFEST).exists():
        raise Nas3dError(f"{folder} is neither a run nor a bundle")
    run = TrainedRun.open(folder, space) if (folder / RECORD).exists() else None
    with tempfile.TemporaryDirectory() as scratch:
        bundle, title = (folder / BUNDLE if run else folder), "The network"
        if run and (scores := read_scores(folder)):
            best = min(scores, key=lambda score: run.task.error(score["figures"]))
            bundle, title = Path(scratch, BUNDLE), "The subnet that validates best"
            extract(bundle, run=folder, arch=best["arch"], space=space, backend="cpu")
        opened = Bundle.open(bundle)
        sections = [network.overview(opened, title)]
        sections += _task_sections(opened, run, list(map(Path, compare)))
        if run:
            arch = read_json(bundle / ARCH, {"arch": dict})["arch"]
            sections += [
                training.frontier(run, arch),
                training.curves(run),
                training.probabilities(run),
            ]
        sections.append(network.time_by_part(opened))
    template = jinja2.Template(
        (files("nas3d.reports") / "page.html").read_text("utf-8"), autoescape=True
    )
    shown = [s for s in sections if s.text or s.tables or s.images]
    html = template.render(sections=shown, task=opened.manifest["task"], version=__version__)
    write_atomically(page, html.encode())
    return {"out": str(page)}


def _task_sections(bundle: Bundle, run: TrainedRun | None, rivals: list[Path]) -> list[Section]:
    model = load(bundle.folder, "cpu", check=False)
    if rivals and (run is None or run.config.task != "ct"):
        raise Nas3dError("--compare is for CT runs")
    if bundle.manifest["task"] == "stereo":
        from nas3d.reports.stereo import samples

        return samples(model, run.task if run else None)
    from nas3d.reports import ct

    if run is None:
        return [ct.maps_section(model, None)]
    compared = [ct.rivals_section(run.folder, rivals)] if rivals else []
    sections = [ct.test_section(run.folder), *compared, ct.cohort_section(run.folder)]
    return [*sections, ct.maps_section(model, run.folder)]
