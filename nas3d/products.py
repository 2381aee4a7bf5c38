"""The one table from a task's name to its parts. Nothing else in the core names a product."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from nas3d.ct import parts as ct
from nas3d.errors import Nas3dError
from nas3d.stereo import parts as stereo

if TYPE_CHECKING:
    from nas3d.backends.model import Model
    from nas3d.extraction.exporter import Exporter
    from nas3d.reports.section import Section
    from nas3d.train.task import Task

DEFAULT_TASK, DEFAULT_SPACE = "stereo", "elastic_stereo"
SHIPPED_RUN = Path(__file__).parent / "pretrained" / "stereo"


class Product(Protocol):
    """Each part is imported when it is asked for, so a device needs no training packages."""

    TITLE: str

    def task(self) -> type[Task]: ...

    def exporter(self) -> Callable[..., Exporter]:
        """Called with a task."""

    def model(self) -> type[Model]: ...

    def report(self, bundle: Path, task: Task | None, rivals: Sequence[Path]) -> list[Section]:
        """The product's own sections about `bundle`, and about the run of `task`, if any."""


PRODUCTS: dict[str, Product] = {"stereo": stereo, "ct": ct}


def product_named(name: str, source: object = "task") -> Product:
    if name not in PRODUCTS:
        raise Nas3dError(f"{source}: 'task' must be one of {', '.join(PRODUCTS)}, not '{name}'")
    return PRODUCTS[name]
