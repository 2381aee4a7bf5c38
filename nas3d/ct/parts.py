"""The CT product, as the core sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nas3d.errors import needing_extra

if TYPE_CHECKING:
    from nas3d.backends.model import Model
    from nas3d.extraction.exporter import Exporter
    from nas3d.reports.section import Section
    from nas3d.train.task import Task

TITLE = "CT"


def task() -> type[Task]:
    with needing_extra("a CT search"):
        from nas3d.ct.task import CtTask

    return CtTask


def exporter() -> Callable[..., Exporter]:
    from nas3d.ct.exporter import CtExporter
    from nas3d.ct.families.exporter import FamiliesExporter
    from nas3d.ct.families.task import FamiliesTask

    def make(task: Any, supernet: Any = None) -> Exporter:
        return (FamiliesExporter if isinstance(task, FamiliesTask) else CtExporter)(task, supernet)

    return make


def model() -> type[Model]:
    with needing_extra("a CT bundle"):
        from nas3d.ct.model import CtModel

    return CtModel


def report(bundle: Path, task: Task | None, rivals: Sequence[Path]) -> list[Section]:
    from nas3d.ct.reports.run import sections

    return sections(bundle, task, rivals)
