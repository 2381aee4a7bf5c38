"""The stereo product, as the core sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nas3d.backends.model import Model
    from nas3d.extraction.exporter import Exporter
    from nas3d.reports.section import Section
    from nas3d.train.task import Task

TITLE = "stereo"


def task() -> type[Task]:
    from nas3d.stereo.task import StereoTask

    return StereoTask


def exporter() -> Callable[..., Exporter]:
    from nas3d.stereo.exporter import StereoExporter

    return StereoExporter


def model() -> type[Model]:
    from nas3d.stereo.model import StereoModel

    return StereoModel


def report(bundle: Path, task: Task | None, rivals: Sequence[Path]) -> list[Section]:
    from nas3d.stereo.report import sections

    return sections(bundle, task, rivals)
