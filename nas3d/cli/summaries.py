"""Each command's result, for a person."""

from pathlib import Path
from typing import Any

Result = dict[str, Any]
_TITLES = {
    "epe": "EPE (px)",
    "bad1": "bad-1 (%)",
    "bad2": "bad-2 (%)",
    "d1": "D1 (%)",
    "auc": "AUC",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "precision": "precision",
    "f1": "F1",
}


def _brief(figures: Result) -> str:
    names = [name for name in ("bad2", "epe", "auc", "balanced_accuracy") if name in figures]
    return ", ".join(f"{_TITLES[name]} {figures[name]:.2f}" for name in names)


def _table(figures: Result) -> list[str]:
    lines = []
    for name in (name for name in _TITLES if name in figures):
        value, interval = figures[name], figures[f"{name}_ci"]
        spread = "  (95% interval {:.3f} to {:.3f})".format(*interval) if interval else ""
        lines.append(
            f"  {_TITLES[name]:18}" + ("undefined" if value is None else f"{value:.3f}{spread}")
        )
    return lines


def _classification(figures: Result) -> list[str]:
    positive = f"'{figures['positive']}' is positive" if figures["positive"] else "class means"
    lines = [
        f"{figures['n']} cases of {figures['patients']} patients; {positive}",
        *_table(figures),
    ]
    for name, row in zip(figures["classes"], figures["confusion"], strict=True):
        called = ", ".join(f"{n} {c}" for n, c in zip(row, figures["classes"], strict=True))
        lines.append(f"  true {name}: called {called}")
    if figures.get("auc_mean") is not None:
        count = f"{figures['folds_with_auc']} of {len(figures['folds'])}"
        lines.append(f"  mean AUC {figures['auc_mean']:.3f} over {count} folds")
    return lines + [f"  undefined because {reason}" for reason in figures["undefined"]]


def _target(target: Result) -> str:
    threads = f"{target['threads']} thread{'s' * (target['threads'] > 1)}"
    return f"{target['device']}, {target['backend']}, {target['precision']}, {threads}"


def _synthetic(result: Result) -> list[str]:
    return ["Made from synthetic phantoms, not from patients."] if result.get("synthetic") else []


def _comparison(result: Result) -> str:
    labels = " (model-labelled)" if result.get("labels") == "model-labelled" else ""
    lines = [f"{result['run']}: {result['steps']} steps. On the held-out data{labels}:"]
    for name, before in result["before"].items():
        lines.append(f"  {name:9} before: {_brief(before)}; after: {_brief(result['after'][name])}")
    kept = "It helped" if result["kept"] == "trained" else "It did not help, so it was undone"
    return "\n".join([*lines, f"{kept}. Next: nas3d extract --from {result['run']} ..."])


def choices(result: Result) -> str:
    return "\n".join(f"{name}: {', '.join(map(str, x['_value']))}" for name, x in result.items())


def search(result: Result) -> str:
    if "kept" in result:
        return _comparison(result)
    if "largest" in result:
        return (
            f"{result['run']}: {result['steps']} steps, "
            f"{result['skipped_steps']} of them skipped for lack of labels\n"
            f"Validation, smallest subnet: {_brief(result['smallest'])}\n"
            f"Validation, largest subnet:  {_brief(result['largest'])}"
        )
    lines = [cohort(result["cohort"], Path(result["run"], "cohort"))] if "cohort" in result else []
    lines.append(extract(result | {"bundle": Path(result["run"], "bundle")}))
    if "test" in result:
        lines.append("Test: " + "\n".join(_classification(result["test"])))
    return "\n".join(lines)


def _latency(latency: Result) -> str:
    return (
        f"{'Latency' if latency['measured'] else 'Predicted latency'} at "
        f"{'x'.join(map(str, latency['size']))}: median {latency['median_ms']:.1f} ms, "
        f"95th percentile {latency['p95_ms']:.1f} ms ({_target(latency)})"
    )


def extract(result: Result) -> str:
    lines = [
        f"{result['bundle']}: {result['params']:,} parameters, {result['macs'] / 1e9:.2f} GMAC",
        _latency(result["latency"]),
        f"Validation in float32: {_brief(result['validation'])}",
    ]
    if not result["latency"]["measured"]:
        lines.append(f"On the device, `nas3d profile {result['bundle']}` measures it.")
    return "\n".join([*lines, *_synthetic(result)])


def predict(result: Result) -> str:
    count = f", {result['frames']} frames" if result.get("frames", 1) > 1 else ""
    return f"Wrote {result['out']}{count}\nRun on {_target(result['ran_on'])}"


def probes(result: Result) -> str:
    return (
        f"{result['out']}: {result['probes']} probes. Copy them to the device, and run there\n"
        f"  nas3d profile {result['out']} --out device.json\n"
        f"or, where its Python is older than 3.10, sh {Path(result['out'], 'trtexec.sh')}"
    )


def profile(result: Result) -> str:
    mode = f", power mode {result['power_mode']}" if result["power_mode"] else ""
    return (
        f"{result['out']}: {result['probes']} probes took {result['fastest_ms']:.1f} to "
        f"{result['slowest_ms']:.1f} ms ({_target(result)}{mode})\n"
        f"Next: nas3d extract --profile {result['out']} --latency ..."
    )


def timed_bundle(result: Result) -> str:
    lines = [f"Stated: {_latency(result['stated'])}", f"Now:    {_latency(result['latency'])}"]
    if "engine" in result:
        off_by = ", ".join(f"{name} {value:.2g}" for name, value in result["off_by"].items())
        lines.insert(0, f"{result['engine']} agrees with float32 within: {off_by}")
    return "\n".join(lines)


def doctor(result: Result) -> str:
    facts = {
        key: result[key] for key in ("python", "processor", "gpu", "jetson_linux", "power_mode")
    }
    lines = [f"{key.replace('_', ' '):18}{value}" for key, value in facts.items() if value]
    for name, state in (result["backends"] | {"search, extract": result["training"]}).items():
        if state["ready"]:
            note = "ready" + (", and the default" if name == result["default_backend"] else "")
        else:
            note = state["reason"] + (f". Run: {state['command']}" if state["command"] else "")
        lines.append(f"{name:18}{note}")
    return "\n".join(lines)


def evaluate(result: Result) -> str:
    if "submission" in result:
        return predict(result | {"out": result["submission"], "frames": result["maps"]})
    if result["task"] == "ct":
        lines, unusable = _classification(result), len(result["left_out"])
    else:
        title = f"Means over {result['pairs']} pairs, on pixels that have a true disparity"
        if masked := result["pairs_without_occluded_pixels"]:
            title += f", less the occluded ones that {masked} of them mark"
        lines, unusable = [title, *_table(result)], result["left_out_without_truth"]
    left_out = f"Left out: {result['left_out_as_seen']} that the model saw, {unusable} unusable"
    return "\n".join([*lines, left_out, f"Run on {_target(result['ran_on'])}", *_synthetic(result)])


def cohort(result: Result, folder: Path) -> str:
    lines = [
        f"{result['scans']} scans of {result['patients']} patients; {len(result['left_out'])} "
        f"items left out. {folder / 'accounts.csv'} lists each."
    ]
    for split, counts in result["splits"].items():
        lines.append(f"  {split:6}" + ", ".join(f"{n} {name}" for name, n in counts.items()))
    aucs = [
        f"{k.replace('_', ' ')} {v:.2f}" for k, v in result["shortcuts"].items() if v is not None
    ]
    return "\n".join([*lines, f"AUC without a model, from {', '.join(aucs)}", *_synthetic(result)])


def cam(result: Result) -> str:
    cells, sides = (" x ".join(map(str, result[key])) for key in ("map_cells", "cell_size"))
    return "\n".join(
        [
            f"Predicted {result['prediction']}. Evidence for {result['class']} is in "
            f"{Path(result['out'], 'cam.nii.gz')} and three pictures.",
            f"The map has {cells} cells of {sides} {result['cell_unit']}; "
            "anything finer is interpolation.",
            *_synthetic(result),
        ]
    )


def demo(result: Result) -> str:
    lines = [
        "Stereo: Middlebury's Motorcycle, {}x{}, every pixel with truth".format(*result["size"]),
        _target(result),
        f"{'':12}{'bad-2 %':>9}{'EPE px':>9}{'median ms':>11}",
    ]
    for title, row in (("nas3d", result["nas3d"]), ("OpenCV SGBM", result["sgbm"])):
        lines.append(f"{title:12}{row['bad2']:9.2f}{row['epe']:9.2f}{row['median_ms']:11.1f}")
    lines.append(f"In {result['out']}: bundle/, disparity.pfm, disparity.png, confidence.png")
    if ct := result.get("ct"):
        place = "inside" if ct["peak_in_lesion"] else "outside"
        lines += ["", "CT: " + search(ct["search"]), "", cam(ct["cam"])]
        lines.append(f"On this new phantom, the map's peak is {place} the lesion.")
    return "\n".join(lines)
