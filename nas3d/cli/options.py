"""What several commands share: the application, common options, and printing a result."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from nas3d.artifacts.progress import speaks
from nas3d.errors import Nas3dError

app = typer.Typer(
    help="Neural architecture search for stereo and 3D vision.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def option(text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, **settings)


def spellings(pairs: list[str] | None) -> dict[str, str]:
    parts = [pair.rpartition("=") for pair in pairs or ()]
    for old, _, new in (part for part in parts if not part[0]):
        raise Nas3dError(f"--label-map {old}{new} must be written as OLD=NEW")
    return {old: new for old, _, new in parts}


ResultT = TypeVar("ResultT")


def show(result: ResultT, as_json: bool, summary: Callable[[ResultT], str]) -> None:
    if speaks():
        typer.echo(json.dumps(result) if as_json else summary(result))


Json = Annotated[bool, option("Print one JSON object.", "--json")]
Overwrite = Annotated[bool, option("Replace an earlier result.", "--overwrite")]
BundlePath = Annotated[Path, typer.Argument(help="A folder made by extract.")]
Backend = Annotated[
    str | None, option("tensorrt, torch, cuda, cpu or openvino. Default: this machine's fastest.")
]
Threads = Annotated[int | None, option("CPU threads. Default: 1, or a bundle's own.")]
Labels = Annotated[Path | None, option("CT: a CSV or Excel sheet of patients and labels.")]
PatientColumn = Annotated[str | None, option("CT: the sheet's column of patients.")]
PathColumn = Annotated[str | None, option("CT: its column of scans' paths, if it has one.")]
LabelColumn = Annotated[
    list[str] | None, option("CT: its column of labels. Repeat it for findings.")
]
LabelMap = Annotated[
    list[str] | None, option("CT: OLD=NEW, another spelling of a label. Repeatable.")
]
Positive = Annotated[str | None, option("CT: of two classes, the one that sensitivity is about.")]
Space = Annotated[str | None, option("FILE.py:ClassName: where your own space is.")]
From = Annotated[Path | None, option("A run. Default: the shipped supernet.", "--from")]
Size = Annotated[str | None, option("HEIGHTxWIDTH of the views. Default: 384x768.")]
MaxDisparity = Annotated[int | None, option("In pixels. Default: 192.")]
Calib = Annotated[list[Path] | None, option("A calibration file. Repeat it if there are two.")]
Resized = Annotated[bool, option("The views are resized from the calibration's size.", "--resized")]
Check = Annotated[bool, option("Refuse views that are swapped or out of line.")]
Rectified = Annotated[bool, option("The views are rectified already.", "--rectified")]
Zoom = Annotated[float | None, option("Below 1, rectification keeps more of the view.")]
MaxDepth = Annotated[str | None, option("No depth past this, such as 8m.")]
MinConfidence = Annotated[float | None, option("For depth. Default: 0.8.")]
