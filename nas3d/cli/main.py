"""The commands. Each parses its arguments and calls one verb, which it imports only then."""

import logging
import sys
from pathlib import Path
from typing import Annotated, Any, cast

import typer

import nas3d
from nas3d.artifacts.progress import speaks
from nas3d.cli import ct_summaries, device_commands, summaries  # noqa: F401 - it adds its commands
from nas3d.cli.options import (
    Backend,
    BundlePath,
    Calib,
    Check,
    From,
    Json,
    LabelColumn,
    LabelMap,
    Labels,
    MaxDepth,
    MaxDisparity,
    MinConfidence,
    Overwrite,
    PathColumn,
    PatientColumn,
    Positive,
    Rectified,
    Resized,
    Size,
    Space,
    Threads,
    Zoom,
    app,
    option,
    show,
    spellings,
)
from nas3d.errors import Nas3dError, needing_extra

Settings = Annotated[list[str] | None, typer.Argument(help="key=value, over the config's.")]


def _overrides(settings: list[str] | None, *options: str) -> dict[str, Any]:
    from nas3d.artifacts.config import parse_overrides

    overrides = parse_overrides(settings or [])
    for name in set(options) & set(overrides):
        raise Nas3dError(f"'{name}' is an option here, not a key: see --help")
    return overrides


def _version(asked: bool) -> None:
    if asked:
        typer.echo(f"nas3d {nas3d.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, option("Print the version.", "--version", callback=_version)] = False,
) -> None:
    pass


@app.command(epilog="Example: nas3d demo")
def demo(
    out: Annotated[Path | None, option("Default: the first free of demo, demo-2, ...")] = None,
    latency: Annotated[str, option("The stereo network's budget.")] = "100ms",
    ct_minutes: Annotated[
        float | None, option("Try every CT family for so long, not just one; 0 skips CT.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Both main jobs: stereo on a real pair beside SGBM, and CT on synthetic phantoms."""
    with needing_extra("demo"):
        from nas3d.cli.demo import run_demo

    result = run_demo(out, latency, ct_minutes)
    show(result, as_json, summaries.demo)


@app.command(epilog="Example: nas3d search stereo data=pairs minutes=20 --out runs/mine")
def search(
    config: Annotated[str, typer.Argument(help="A YAML file, or a shipped name: stereo, ct, ...")],
    out: Annotated[Path, option("The run's folder.")],
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Train a supernet, or search and train a classifier. The same command resumes it."""
    result = nas3d.search(config, out, **_overrides(settings, "out"))
    show(result, as_json, summaries.search)


@app.command(epilog="Example: nas3d extract --latency 100ms --size 480x640 --out model")
def extract(
    out: Annotated[Path, option("The bundle's folder.")],
    run: From = None,
    latency: Annotated[str | None, option("Limit on the 95th percentile, such as 100ms.")] = None,
    fps: Annotated[str | None, option("The same limit, as a frame rate.")] = None,
    macs: Annotated[str | None, option("Limit on multiply-adds, such as 2G.")] = None,
    params: Annotated[str | None, option("Limit on parameters, such as 300k.")] = None,
    arch: Annotated[str | None, option("No search: smallest, largest or an arch.json.")] = None,
    size: Size = None,
    max_disparity: MaxDisparity = None,
    backend: Backend = None,
    threads: Threads = None,
    precision: Annotated[str | None, option("auto (the default), fp32, fp16 or int8.")] = None,
    profile: Annotated[Path | None, option("Extract for the device that made this file.")] = None,
    data: Annotated[
        list[Path] | None, option("Calibrates int8; or a Gumbel run's own, to retrain.")
    ] = None,
    space: Space = None,
    searcher: Annotated[
        str, option("evolution, random, nni-tpe, nni-evolution or nni-random.")
    ] = "evolution",
    seed: Annotated[int, option("Of the searcher.", min=0)] = 0,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write the most accurate network that fits a budget, here or on a profiled device."""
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
        precision=precision,
        profile=profile,
        data=data,
        space=space,
        searcher=searcher,
        seed=seed,
        overwrite=overwrite,
    )
    result = {"bundle": str(out)} | {key: value for key, value in manifest.items() if key != "seen"}
    show(result, as_json, lambda _: summaries.extract(manifest, out))


@app.command(
    epilog="Examples: nas3d predict model left.png right.png --calib calib.txt --out result; "
    "nas3d predict run/bundle a.nii.gz dicom_folder --out predictions.csv"
)
def predict(
    bundle: BundlePath,
    inputs: Annotated[
        list[str],
        typer.Argument(
            help="CT scans, or folders of them. Or images, folders, videos or cameras (camera:0): "
            "left and right, or one side by side. Or a bag, or a EuRoC folder."
        ),
    ],
    out: Annotated[Path, option("Stereo: a folder. CT: a CSV file.")],
    calib: Calib = None,
    focal: Annotated[str | None, option("In pixels. With --baseline, in place of --calib.")] = None,
    baseline: Annotated[str | None, option("With its unit, such as 12cm.")] = None,
    principal: Annotated[str | None, option("X,Y in pixels, with --focal.")] = None,
    zoom: Zoom = None,
    max_depth: MaxDepth = None,
    resized: Resized = False,
    rectified: Rectified = False,
    check: Check = True,
    min_confidence: MinConfidence = None,
    write: Annotated[str | None, option("Only these, such as depth,confidence.")] = None,
    frames: Annotated[int | None, option("Stop after this many.", min=1)] = None,
    backend: Backend = None,
    threads: Threads = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Compute disparity, depth and a point cloud, or scans' class probabilities."""
    model = nas3d.load(
        bundle,
        backend,
        threads,
        calib=calib,
        focal=focal,
        baseline=baseline,
        principal=principal,
        zoom=zoom,
        max_depth=max_depth,
        resized=resized,
        rectified=rectified,
        check=check,
        min_confidence=min_confidence,
    )
    outputs = write.lower().replace(",", " ").split() if write else None
    options = {name: x for name, x in (("outputs", outputs), ("limit", frames)) if x}
    result = model.predict_files(inputs, out, overwrite, **options)
    show(result, as_json, summaries.predict)
    if failed := result["errors"]:
        raise Nas3dError(
            f"{len(failed)} of {result['count']} scans have no prediction: {failed[0]}"
        )


@app.command(epilog="Example: nas3d adapt --data my_pairs minutes=20 --out runs/mine")
def adapt(
    data: Annotated[list[str], option("A data set, or any source of predict. Repeat it for two.")],
    out: Annotated[Path, option("The run's folder.")],
    settings: Settings = None,
    run: From = None,
    truth: Annotated[bool, option("Use true disparities, if there are any.")] = True,
    calib: Calib = None,
    zoom: Zoom = None,
    resized: Resized = False,
    rectified: Rectified = False,
    check: Check = True,
    as_json: Json = False,
) -> None:
    """Fit the stereo supernet to a camera, for every later extraction. The same command resumes."""
    overrides = _overrides(
        settings, "out", "data", "run", "truth", "calib", "zoom", "resized", "rectified", "check"
    )
    result = nas3d.adapt(
        data,
        out,
        run=run,
        truth=truth,
        calib=calib,
        zoom=zoom,
        resized=resized,
        rectified=rectified,
        check=check,
        **overrides,
    )
    show(result, as_json, summaries.search)


@app.command(epilog="Example: nas3d choices easnet --out search_space.json")
def choices(
    config: Annotated[str, typer.Argument(help="A config, as for search; or a run's folder.")],
    settings: Settings = None,
    out: Annotated[Path | None, option("Write the choices here, in nni's format.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """List a search space's choices, or export them for nni."""
    show(nas3d.choices(config, out, overwrite, **_overrides(settings)), as_json, summaries.choices)


@app.command(epilog="Example: nas3d evaluate model --data kitti2015")
def evaluate(
    bundle: BundlePath,
    data: Annotated[Path, option("Stereo pairs with truth, or labelled scans.")],
    labels: Labels = None,
    positive: Positive = None,
    patient_column: PatientColumn = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    label_map: LabelMap = None,
    lesions: Annotated[Path | None, option("CT: a sheet of lesions, to score the maps.")] = None,
    out: Annotated[Path | None, option("CT: a folder for predictions and a report.")] = None,
    overwrite: Overwrite = False,
    submission: Annotated[
        Path | None, option("Stereo: write the files for a benchmark's server here.")
    ] = None,
    backend: Backend = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Measure a bundle on labelled data, less what it was trained or chosen on."""
    result = nas3d.evaluate(
        bundle,
        data,
        labels,
        submission=submission,
        lesions=lesions,
        out=out,
        overwrite=overwrite,
        patient_column=patient_column,
        path_column=path_column,
        label_column=label_column or (),
        label_map=spellings(label_map),
        positive=positive,
        backend=backend,
        threads=threads,
    )
    show(result, as_json, summaries.evaluate)


@app.command(epilog="Example: nas3d report runs/ct --compare runs/resnet --out report.html")
def report(
    source: Annotated[Path, typer.Argument(help="A run or a bundle.")],
    out: Annotated[Path, option("An HTML file.")],
    compare: Annotated[
        list[Path] | None, option("CT: a run on the same cohort. Repeatable.")
    ] = None,
    space: Space = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write one page that opens offline, and names no patient or path."""
    result = nas3d.report(source, out, compare=compare or (), space=space, overwrite=overwrite)
    show(result, as_json, lambda _: f"Wrote {out}")


@app.command(epilog="Example: nas3d cohort scans --labels labels.xlsx --out my_cohort")
def cohort(
    data: Annotated[Path, typer.Argument(help="A folder of scans, or a MedMNIST npz file.")],
    out: Annotated[Path, option("The cohort's folder.")],
    labels: Labels = None,
    positive: Positive = None,
    patient_column: PatientColumn = None,
    path_column: PathColumn = None,
    label_column: LabelColumn = None,
    label_map: LabelMap = None,
    window: Annotated[tuple[float, float] | None, option("LOW HIGH. Default: fitted.")] = None,
    series: Annotated[
        list[str] | None, option("A word of the DICOM series to use. Repeatable.")
    ] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Check CT scans, account for every file, and freeze splits by patient."""
    result = nas3d.cohort(
        data,
        out,
        labels,
        window=window,
        positive=positive,
        series=series or (),
        patient_column=patient_column,
        path_column=path_column,
        label_column=label_column or (),
        label_map=spellings(label_map),
        overwrite=overwrite,
    )
    show(result, as_json, lambda result: ct_summaries.cohort(result, out))


@app.command(epilog="Example: nas3d cam run/bundle scan.nii.gz --out maps")
def cam(
    bundle: BundlePath,
    scan: Annotated[str, typer.Argument(help="A scan's file or folder, or a folder of scans.")],
    out: Annotated[Path, option("A folder for cam.nii.gz and the pictures.")],
    target: Annotated[str | None, option("Default: the predicted class.", "--class")] = None,
    layer: Annotated[str | None, option("Grad-CAM at this layer; '?' lists them.")] = None,
    space: Space = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Show where a CT model finds its evidence."""
    result = nas3d.cam(
        bundle, scan, out, target=target, layer=layer, space=space, overwrite=overwrite
    )
    show(result, as_json, ct_summaries.cam)
    if failed := cast(Any, result).get("errors"):
        raise Nas3dError(f"{len(failed)} scans have no map: {failed[0]}")


def run(words: list[str]) -> None:
    log = logging.getLogger("nas3d")
    log.handlers = [logging.StreamHandler()]
    log.setLevel(logging.INFO if speaks() else logging.ERROR)
    try:
        app(words, prog_name="nas3d")
    except OSError as error:
        sys.exit(
            f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}"
        )
    except Nas3dError as error:
        sys.exit(f"error: {error}")
