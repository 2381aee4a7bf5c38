"""`nas3d.report`."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

from nas3d.artifacts.bundle import ARCH, MANIFEST, Bundle
from nas3d.artifacts.files import check_file, read_json, write_atomically
from nas3d.artifacts.run import BUNDLE, RECORD, read_scores
from nas3d.errors import Nas3dError
from nas3d.extraction.extractor import extract
from nas3d.products import product_named
from nas3d.reports import network, training
from nas3d.reports.html import render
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
    check_file(page, overwrite, [folder, *map(Path, compare)], b"<title>nas3d report")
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
        product = product_named(opened.manifest["task"], bundle)
        sections = product.report(bundle, run.task if run else None, list(map(Path, compare)))
        sections.append(network.overview(opened, title))
        if run:
            arch = read_json(bundle / ARCH, {"arch": dict})["arch"]
            sections += [
                training.frontier(run, arch),
                training.curves(run),
                training.probabilities(run, arch),
            ]
        sections.append(network.time_by_part(opened))
    write_atomically(page, render(product.TITLE, sections).encode())
    return {"out": str(page)}
