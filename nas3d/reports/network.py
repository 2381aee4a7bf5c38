"""The sections about one network: its metrics, its architecture, and where its time goes."""

from __future__ import annotations

import json
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import onnxruntime

from nas3d.artifacts.bundle import ARCH, MODEL, Bundle
from nas3d.artifacts.files import read_json
from nas3d.backends.hardware import processor
from nas3d.metric_names import title_of
from nas3d.reports.section import Section

_PROFILED_RUNS = 4
_SHOWN_PARTS = 10
_WRAPPERS = r"^(float32/)?/((network|body|findings[.\d]*|members[._\d]*)/)*"


def overview(bundle: Bundle, title: str) -> Section:
    manifest, latency = bundle.manifest, bundle.manifest["latency"]
    where = "{device}, {backend}, {precision}, threads: {threads}".format(**latency)
    rows: list[list[Any]] = [
        ["Space", manifest["space"]["name"]],
        ["Parameters", f"{manifest['params']:,}"],
        [
            "Multiply-adds",
            f"{manifest['macs'] / 1e9:.2f} G at {'x'.join(map(str, latency['size']))}",
        ],
        [
            "Latency" if latency["measured"] else "Predicted latency",
            f"{latency['median_ms']:.1f} ms; 95th percentile {latency['p95_ms']:.1f} ms ({where})",
        ],
        [
            f"On {manifest.get('validated_on', 'validation data')}",
            ", ".join(f"{title_of(k)} {x:.3g}" for k, x in manifest["validation"].items()),
        ],
    ]
    stages: dict[str, dict[str, object]] = {}
    for name, option in read_json(bundle.folder / ARCH, {"arch": dict})["arch"].items():
        stage, _, choice = name.partition(".")
        if name not in manifest.get("unused", ()):
            stages.setdefault(stage if choice else "whole network", {})[choice or stage] = option
    return Section(title, tables=[rows], stages=stages)


def time_by_part(bundle: Bundle) -> Section:
    with tempfile.TemporaryDirectory() as scratch:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.enable_profiling, options.profile_file_prefix = True, f"{scratch}/profile"
        model, check = (bundle.folder / MODEL).read_bytes(), bundle.check()
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        for _ in range(_PROFILED_RUNS):
            session.run(None, {tensor.name: check[tensor.name] for tensor in session.get_inputs()})
        events = json.loads(Path(session.end_profiling()).read_bytes())
    nodes = [event for event in events if event["cat"] == "Node"]
    parts, operators = Counter[str](), Counter[str]()
    count = len(nodes) // _PROFILED_RUNS
    # Each node's fastest run, as the first two also allocate.
    for event in (min(nodes[n::count], key=lambda event: event["dur"]) for n in range(count)):
        parts[_part_of(event["name"])] += event["dur"]
        operators[event["args"]["op_name"]] += event["dur"]
    section = Section("Where the time goes", f"ONNX Runtime on one thread of {processor()}.")
    for caption, spent in (("By part of the network", parts), ("By operator", operators)):
        names, microseconds = zip(*spent.most_common(_SHOWN_PARTS)[::-1], strict=True)
        with section.chart(caption, "ms", "") as axes:
            axes.barh(names, [total / 1e3 for total in microseconds])
    return section


def _part_of(node: str) -> str:
    """Its outermost module or, of numbered ones such as `scales.0/scales.1`, the innermost."""
    *path, _ = re.sub(_WRAPPERS, "", node).split("/")
    if not path:
        return "between parts"
    numbered = re.escape(path[0].partition(".")[0]) + r"\.\d+"
    return next((name for name in path[::-1] if re.fullmatch(numbered, name)), path[0])
