"""The commands that take a network to a device."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import nas3d
from nas3d.cli import summaries
from nas3d.cli.options import (
    Backend,
    BundlePath,
    Calib,
    Check,
    From,
    Json,
    MaxDepth,
    MaxDisparity,
    MinConfidence,
    Overwrite,
    Rectified,
    Resized,
    Size,
    Space,
    Threads,
    Zoom,
    app,
    option,
    show,
)
from nas3d.errors import Nas3dError

if TYPE_CHECKING:
    from nas3d.artifacts.bundle import Latency


@app.command(epilog="Example: nas3d probes --size 480x640 --precision fp16 --out probes")
def probes(
    out: Annotated[Path, option("A folder to copy to the device.")],
    run: From = None,
    size: Size = None,
    max_disparity: MaxDisparity = None,
    precision: Annotated[str, option("fp32, fp16 or int8.")] = "fp32",
    backend: Annotated[str, option("For int8: tensorrt or cpu.")] = "tensorrt",
    space: Space = None,
    as_json: Json = False,
) -> None:
    """Write graphs for another device to time, so that extract can work for it."""
    result = nas3d.probes(
        out,
        run=run,
        size=size,
        max_disparity=max_disparity,
        precision=precision,
        backend=backend,
        space=space,
    )
    show(result, as_json, summaries.probes)


@app.command(epilog="Examples: nas3d profile probes --out jetson.json; nas3d profile model")
def profile(
    source: Annotated[Path, typer.Argument(help="A folder of probes, or a bundle.")],
    out: Annotated[Path | None, option("For probes: the profile's file.")] = None,
    backend: Backend = None,
    threads: Threads = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Time probes into a profile of this device, or time a bundle against its budget."""
    result = nas3d.profile(source, out, backend=backend, threads=threads, overwrite=overwrite)
    if result["kind"] == "profile":
        show(result, as_json, summaries.profile)
    else:
        show(result, as_json, summaries.timed_bundle)
        _require_budget(source, result["latency"])


@app.command(epilog="Example: nas3d build model")
def build(bundle: BundlePath, overwrite: Overwrite = False, as_json: Json = False) -> None:
    """Build a bundle's TensorRT engine on this device, check it and time it."""
    result = nas3d.build(bundle, overwrite=overwrite)
    show(result, as_json, summaries.build)
    _require_budget(bundle, result["latency"])


def _require_budget(bundle: Path, latency: "Latency") -> None:
    if latency.get("over_budget"):
        budget, found = latency["budget_ms"], latency["p95_ms"]
        raise Nas3dError(
            f"{bundle} is over its {budget:g} ms budget here, at {found:.1f} ms. Check "
            "the power mode and other load, then profile this device and extract again"
        )


@app.command(epilog="Example: nas3d doctor")
def doctor(as_json: Json = False) -> None:
    """Say what this machine can run, and how to add what is missing."""
    show(nas3d.doctor(), as_json, summaries.doctor)


@app.command(
    epilog="Example: nas3d ros model --ros-args -r __ns:=/stereo",
    context_settings={"ignore_unknown_options": True},
)
def ros(
    bundle: BundlePath,
    ros_args: Annotated[
        list[str] | None, typer.Argument(help="--ros-args and what follows.")
    ] = None,
    calib: Calib = None,
    zoom: Zoom = None,
    max_depth: MaxDepth = None,
    min_confidence: MinConfidence = None,
    resized: Resized = False,
    rectified: Rectified = False,
    check: Check = True,
    backend: Backend = None,
    threads: Threads = None,
) -> None:
    """Run a ROS 2 node in place of stereo_image_proc, until Ctrl-C."""
    if ros_args and ros_args[0] != "--ros-args":
        raise Nas3dError(f"'{ros_args[0]}' is no option of this command; ROS's follow --ros-args")
    from nas3d.stereo.ros.node import run_node

    model = nas3d.load(
        bundle,
        backend,
        threads,
        calib=calib,
        zoom=zoom,
        max_depth=max_depth,
        min_confidence=min_confidence,
        resized=resized,
        rectified=rectified,
        check=check,
    )
    run_node(model, ros_args or [])
