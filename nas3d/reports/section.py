"""Charts and pictures, as addresses that hold their own data."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from nas3d.artifacts.images import image_bytes

_STYLE: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "legend.edgecolor": "none",
    "svg.hashsalt": "nas3d",
    "text.parse_math": False,  # a class may be named $1$
    "axes.formatter.use_mathtext": False,
}


class Viewer(NamedTuple):
    """A stack of slices, each with a map that can be laid over it."""

    caption: str
    slices: list[tuple[str, str]]
    """The addresses of each slice and its map."""
    start: int


@dataclass
class Section:
    title: str
    text: str = ""
    tables: list[list[list[Any]]] = field(default_factory=list)
    """Each one's first row is its header."""
    images: list[tuple[str, str]] = field(default_factory=list)
    """Addresses and captions."""
    stages: dict[str, dict[str, object]] = field(default_factory=dict)
    viewers: list[Viewer] = field(default_factory=list)
    points: list[str] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)
    leads: bool = False
    """Whether it is the answer, with which the page opens."""

    @contextmanager
    def chart(self, caption: str, x: str, y: str, log: str = "") -> Iterator[Any]:
        """Axes to draw on. `log` names those with a logarithmic scale."""
        with matplotlib.rc_context(_STYLE):
            figure = Figure((4.6, 3.1), layout="constrained")
            axes = figure.subplots()
            yield axes
            for name in log:
                axes.set(**{f"{name}scale": "log"})
                axis = getattr(axes, f"{name}axis")
                axis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 2, 5)))
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter("")
            axes.set(xlabel=x, ylabel=y)
            if axes.get_legend_handles_labels()[0]:
                axes.legend()
            figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
        self.images.append((_address("svg+xml", file.getvalue()), caption))

    def picture(self, caption: str, pixels: np.ndarray) -> None:
        self.images.append((picture_address(pixels), caption))


def picture_address(pixels: np.ndarray) -> str:
    return _address("jpeg", image_bytes(pixels, ".jpg"))


def _address(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
