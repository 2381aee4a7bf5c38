"""The commands. Each parses its arguments and calls one verb, which it imports only then."""

import json
import logging
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import nas3d
from nas3d.cli import summaries
from nas3d.errors import Nas3dError

app = typer.Typer(
    help="Neural architecture search for stereo and 3D vision.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _option(text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, **settings)


Json = Annotated[bool, _option("Print one JSON object.", "--json")]
Overwrite = Annotated[bool, _option("Replace an earlier result in --out.", "--overwrite")]
BundlePath = Annotated[Path, typer.Argument(help="A folder made by extract.")]
Backend = Annotated[str | None, _option("cpu or cuda. Default: as the bundle was timed.")]
Threads = Annotated[int | None, _option("CPU threads. Default: as the bundle was timed.")]
Labels = Annotated[Path | None, _option("CT: a CSV or Excel sheet with patient, path and label.")]
Space = Annotated[str | None, _option("FILE.py:ClassName: where your own space is.")]


def _version(asked: bool) -> None:
    if asked:
        typer.echo(f"nas3d {nas3d.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, _option("Print the version.", "--version", callback=_version)] = False,
) -> None:
    pass


@app.command(epilog="Example: nas3d demo")
def demo(
    out: Annotated[Path | None, _option("Default: the first free of demo, demo-2, ...")] = None,
    latency: Annotated[str, _option("The stereo network's budget.")] = "100ms",
    ct_minutes: Annotated[float, _option("The CT search's time; 0 skips it.")] = 1.5,
    as_json: Json = False,
) -> None:
    """Both main jobs: stereo on a real pair beside SGBM, and CT on synthetic phantoms."""
    from nas3d.cli.demo import run_demo

    result = run_demo(out, latency, ct_minutes)
    typer.echo(json.dumps(result) if as_json else summaries.demo(result))


@app.command(epilog="Example: nas3d search stereo data=pairs minutes=20 --out runs/mine")
def search(
    config: Annotated[str, typer.Argument(help="A YAML file, or a shipped name: stereo, ct, ...")],
    out: Annotated[Path, _option("The run's folder.")],
    settings: Annotated[list[str] | None, typer.Argument(help="key=value, over CONFIG's.")] = None,
    as_json: Json = False,
) -> None:
    """Train a supernet, or search and train a classifier. The same command resumes it."""
    from nas3d.artifacts.config import parse_overrides

    overrides = parse_overrides(settings or [])
    if "out" in overrides:
        raise Nas3dError("'out' is not a config key: use --out")
    result = nas3d.search(config, out, **overrides)
    typer.echo(json.dumps(result) if as_json else summaries.search(result))


@app.command(epilog="Example: nas3d extract --latency 100ms --size 480x640 --out model")
def extract(
    out: Annotated[Path, _option("The bundle's folder.")],
    run: Annotated[Path | None, _option("A run. Default: the shipped supernet.", "--from")] = None,
    latency: Annotated[str | None, _option("Limit on the 95th percentile, such as 100ms.")] = None,
    fps: Annotated[str | None, _option("The same limit, as a frame rate.")] = None,
    macs: Annotated[str | None, _option("Limit on multiply-adds, such as 2G.")] = None,
    params: Annotated[str | None, _option("Limit on parameters, such as 300k.")] = None,
    arch: Annotated[str | None, _option("No search: smallest, largest or an arch.json.")] = None,
    size: Annotated[str | None, _option("HEIGHTxWIDTH of the views. Default: 384x768.")] = None,
    max_disparity: Annotated[int | None, _option("In pixels. Default: 192.")] = None,
    backend: Annotated[str, _option("cpu or cuda, through ONNX Runtime.")] = "cpu",
    threads: Annotated[int, _option("CPU threads that the network will have.")] = 1,
    space: Space = None,
    seed: Annotated[int, _option("Of the evolutionary search.", min=0)] = 0,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write the most accurate network that fits a budget on this machine."""
    manifest = nas3d.extract(
        out,
        run=run,
        latency=latency,
        fps=fps,
        macs=macs,
        params=params,
        arch=arch,
        size=size,
        max_disparity=max_disparity,
        backend=backend,
        threads=threads,
        space=space,
        seed=seed,
        overwrite=overwrite,
    )
    result = {"bundle": str(out)} | {key: manifest[key] for key in manifest if key != "seen"}
    typer.echo(json.dumps(result) if as_json else summaries.extract(result))


@app.command(
    epilog="Examples: nas3d predict model left.png right.png --out result; "
    "nas3d predict run/bundle a.nii.gz dicom_folder --out predictions.csv"
)
def predict(
    bundle: BundlePath,
    inputs: Annotated[list[str], typer.Argument(help="The left and right views, or CT scans.")],
    out: Annotated[Path, _option("Stereo: a folder. CT: a CSV file.")],
    backend: Backend = None,
    threads: Threads = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Compute a rectified pair's disparity, or scans' class probabilities."""
    result = nas3d.load(bundle, backend, threads).predict_files(inputs, out, overwrite)
    typer.echo(json.dumps(result) if as_json else f"Wrote {result['out']}")
    if failed := [row["error"] for row in result.get("rows", []) if "error" in row]:
        raise Nas3dError(f"{len(failed)} of {len(inputs)} scans have no prediction: {failed[0]}")


@app.command(epilog="Example: nas3d evaluate model --data kitti2015")
def evaluate(
    bundle: BundlePath,
    data: Annotated[Path, _option("Stereo pairs with truth, or labelled scans.")],
    labels: Labels = None,
    backend: Backend = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Measure a bundle on labelled data, less what it was trained or chosen on."""
    result = nas3d.evaluate(bundle, data, labels, backend=backend, threads=threads)
    typer.echo(json.dumps(result) if as_json else summaries.evaluate(result))


@app.command(epilog="Example: nas3d cohort scans --labels labels.xlsx --out my_cohort")
def cohort(
    data: Annotated[Path, typer.Argument(help="A folder of scans, or a MedMNIST npz file.")],
    out: Annotated[Path, _option("The cohort's folder.")],
    labels: Labels = None,
    window: Annotated[tuple[float, float] | None, _option("LOW HIGH. Default: fitted.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Check CT scans, account for every file, and freeze splits by patient."""
    result = nas3d.cohort(data, out, labels, window=window, overwrite=overwrite)
    typer.echo(json.dumps(result) if as_json else summaries.cohort(result, out))


@app.command(epilog="Example: nas3d cam run/bundle scan.nii.gz --out maps")
def cam(
    bundle: BundlePath,
    scan: Annotated[str, typer.Argument(help="A scan's file or folder.")],
    out: Annotated[Path, _option("A folder for cam.nii.gz and the pictures.")],
    target: Annotated[str | None, _option("Default: the predicted class.", "--class")] = None,
    layer: Annotated[str | None, _option("Grad-CAM at this layer; '?' lists them.")] = None,
    space: Space = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Show where a CT model finds its evidence."""
    result = nas3d.cam(
        bundle, scan, out, target=target, layer=layer, space=space, overwrite=overwrite
    )
    typer.echo(json.dumps(result) if as_json else summaries.cam(result))


def main(command: str | None = None) -> None:
    """Run the command line, or the one `command` that a script in tools/ stands for."""
    log = logging.getLogger("nas3d")
    log.handlers = [logging.StreamHandler()]
    log.setLevel(logging.INFO)
    try:
        app([*([command] if command else []), *sys.argv[1:]], prog_name="nas3d")
    except OSError as error:
        sys.exit(
            f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}"
        )
    except Nas3dError as error:
        sys.exit(f"error: {error}")
