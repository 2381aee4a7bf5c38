"""Each command's result, for a person."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from nas3d.cli import ct_summaries, wording

if TYPE_CHECKING:
    from nas3d.artifacts.bundle import Manifest
    from nas3d.backends.doctor import Checkup
    from nas3d.backends.model import Predicted
    from nas3d.backends.profiling import BuildResult, ProfileResult, TimedBundle
    from nas3d.cli.demo import DemoResult
    from nas3d.extraction.probes import ProbesResult
    from nas3d.extraction.tuners import NniChoice
    from nas3d.pipelines.evaluation import Evaluation
    from nas3d.pipelines.results import ContinuedResult, NetworkResult, SearchResult
    from nas3d.stereo.evaluation import PairsResult

_FEW_THIN_PERCENT = 50


def choices(result: Mapping[str, NniChoice]) -> str:
    return "\n".join(f"{name}: {', '.join(map(str, x['_value']))}" for name, x in result.items())


def search(result: SearchResult) -> str:
    if result["kind"] == "continued":
        return _comparison(result)
    if result["kind"] == "supernet":
        return (
            f"{result['run']}: {result['steps']} steps, "
            f"{result['skipped_steps']} of them skipped for lack of labels\n"
            f"Validation, smallest subnet: {wording.main_metrics(result['smallest'])}\n"
            f"Validation, largest subnet:  {wording.main_metrics(result['largest'])}"
        ) + "".join(f"\n{text}. Give it more time." for text in result.get("unlearnt", ()))
    lines, of_task = (
        [extract(result, Path(result["run"], "bundle"))],
        cast(Mapping[str, Any], result),
    )
    if cohort := of_task.get("cohort"):
        lines.insert(0, ct_summaries.cohort(cohort, Path(result["run"], "cohort")))
    lines += ct_summaries.study(of_task)
    return "\n".join(lines)


def _comparison(result: ContinuedResult) -> str:
    labels = " (model-labelled)" if result.get("labels") == "model-labelled" else ""
    lines = [f"{result['run']}: {result['steps']} steps. On the held-out data{labels}:"]
    for name in result["before"]:
        before, after = (wording.main_metrics(x[name]) for x in (result["before"], result["after"]))
        lines.append(f"  {name:9} before: {before}; after: {after}")
    kept = "It helped" if result["kept"] == "trained" else "It did not help, so it was undone"
    return "\n".join([*lines, f"{kept}. Next: nas3d extract --from {result['run']} ..."])


def extract(result: Manifest | NetworkResult, bundle: Path) -> str:
    validation = result["validation"]
    lines = [
        f"{bundle}: {result['params']:,} parameters, {result['macs'] / 1e9:.2f} GMAC",
        wording.latency(result["latency"]),
        f"On {result.get('validated_on', 'validation data')}: {wording.main_metrics(validation)}",
    ]
    if (thin := validation.get("thin", 100)) < _FEW_THIN_PERCENT:
        lines.append(
            f"This network finds and trusts only {thin:.0f}% of the pixels of validation's poles, "
            "wires and railings. A larger budget finds more."
        )
    if not result["latency"]["measured"]:
        lines.append(f"On the device, `nas3d profile {bundle}` measures it.")
    return "\n".join([*lines, *wording.synthetic(result)])


def predict(result: Predicted) -> str:
    count = f", {result['count']} predictions" if result["count"] > 1 else ""
    return f"Wrote {result['out']}{count}\nRun on {wording.target(result['ran_on'])}"


def probes(result: ProbesResult) -> str:
    return (
        f"{result['out']}: {result['probes']} probes. Copy them to the device, and run there\n"
        f"  nas3d profile {result['out']} --out device.json\n"
        f"or, where its Python is older than 3.10, sh {Path(result['out'], 'trtexec.sh')}"
    )


def profile(result: ProfileResult) -> str:
    mode = f", power mode {result['power_mode']}" if result["power_mode"] else ""
    return (
        f"{result['out']}: {result['probes']} probes took {result['fastest_ms']:.1f} to "
        f"{result['slowest_ms']:.1f} ms ({wording.target(result)}{mode})\n"
        f"Next: nas3d extract --profile {result['out']} --latency ..."
    )


def timed_bundle(result: TimedBundle) -> str:
    stated, now = wording.latency(result["stated"]), wording.latency(result["latency"])
    return f"Stated: {stated}\nNow:    {now}"


def build(result: BuildResult) -> str:
    off_by = ", ".join(f"{name} {value:.2g}" for name, value in result["off_by"].items())
    return f"{result['engine']} agrees with float32 within: {off_by}\n{timed_bundle(result)}"


def doctor(result: Checkup) -> str:
    facts = ("python", "processor", "gpu", "jetson_linux", "power_mode")
    lines = [f"{key.replace('_', ' '):18}{result.get(key)}" for key in facts if result.get(key)]
    for name, state in (result["backends"] | {"search, extract": result["training"]}).items():
        if state["ready"]:
            note = "ready" + (", and the default" if name == result["default_backend"] else "")
        else:
            note = state["reason"] + (f". Run: {state['command']}" if state["command"] else "")
        lines.append(f"{name:18}{note}")
    if result["default_backend"] is None:
        lines.append("There is no default backend until that is mended: name one with --backend.")
    return "\n".join(lines)


def _pairs(result: PairsResult) -> list[str]:
    title = f"Means over {result['pairs']} pairs, on pixels that have a true disparity"
    if masked := result["pairs_without_occluded_pixels"]:
        title += f", less the occluded ones that {masked} of them mark"
    names = [name for name in wording.TITLES if result.get(name) is not None]
    lines = []
    for name, line in zip(names, wording.estimates(result, names), strict=True):
        sgbm = result["sgbm"].get(name)
        lines.append(line if sgbm is None else f"{line:64}SGBM {sgbm:.3f}")
    seen, unusable = result["left_out_as_seen"], result["left_out_without_truth"]
    return [title, *lines, f"Left out: {seen} that the model saw, {unusable} unusable"]


def evaluate(result: Evaluation) -> str:
    describe = {
        "pairs": _pairs,
        "scans": ct_summaries.evaluate,
        "submission": lambda wrote: [f"Wrote {wrote['submission']}, {wrote['maps']} maps"],
    }[result["kind"]]
    lines = cast(Any, describe)(result)
    return "\n".join([*lines, f"Run on {wording.target(result['ran_on'])}"])


def demo(result: DemoResult) -> str:
    lines = [
        "Stereo: Middlebury's Motorcycle, {}x{}, every pixel with truth".format(*result["size"]),
        wording.target(result),
        f"{'':12}{'bad-2 %':>9}{'EPE px':>9}{'median ms':>11}",
    ]
    for title, row in (("nas3d", result["nas3d"]), ("OpenCV SGBM", result["sgbm"])):
        lines.append(f"{title:12}{row['bad2']:9.2f}{row['epe']:9.2f}{row['median_ms']:11.1f}")
    lines.append(f"In {result['out']}: bundle/, disparity.pfm, disparity.png, confidence.png")
    if ct := result["ct"]:
        place = "inside" if ct["peak_in_lesion"] else "outside"
        lines += ["", "CT: " + search(ct["search"]), "", ct_summaries.cam(ct["cam"])]
        lines.append(f"On this new phantom, the map's peak is {place} the lesion.")
    return "\n".join(lines)
