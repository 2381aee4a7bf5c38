"""Times probes with NVIDIA's trtexec, on devices whose Python is too old for nas3d."""

from __future__ import annotations

import json
import re
from pathlib import Path

import numpy as np

from nas3d.artifacts.bundle import Conditions
from nas3d.artifacts.profile import PROBE_GRAPHS, TRTEXEC_SCRIPT
from nas3d.backends.hardware import read_power_mode
from nas3d.backends.registry import TENSORRT
from nas3d.backends.runner import Target
from nas3d.errors import Nas3dError

TIMES = "times"
_SCRIPT = r"""#!/bin/sh
# Times every probe on this device. If it is stopped, run it again: it keeps what is done.
# Then copy times/ back beside the probes, and run there: nas3d profile PROBES --out PROFILE.json
set -eu
cd "$(dirname "$0")"
trtexec=${TRTEXEC:-$(command -v trtexec || echo /usr/src/tensorrt/bin/trtexec)}
[ -x "$trtexec" ] || { echo "error: no trtexec at $trtexec: set TRTEXEC" >&2; exit 1; }

# The options that make each TensorRT time what nas3d's runner does: copies, and a CUDA graph.
options=$("$trtexec" --help 2>&1 || true)
case $options in
  *--includeDataTransfers*) flags="--includeDataTransfers" ;;
  *--stronglyTyped*) flags="--stronglyTyped --useCudaGraph --useSpinWait" ;;
  *) flags="@PRECISION@ --useCudaGraph --useSpinWait" ;;
esac

mkdir -p times
{
  { tr -d '\0' < /proc/device-tree/model; } 2>/dev/null || true
  nvpmodel -q 2>/dev/null | grep 'Power Mode' || true
} > times/state.new
if [ -e times/state.txt ] && ! cmp -s times/state.new times/state.txt; then
  echo "error: times/ is from another device or power mode: move it away" >&2
  exit 1
fi
mv times/state.new times/state.txt

for graph in @GRAPHS@/*.onnx; do
  result=times/$(basename "$graph" .onnx)
  [ -e "$result.json" ] && continue
  echo "timing $graph" >&2
  # shellcheck disable=SC2086
  "$trtexec" --onnx="$graph" $flags --exposeDMA --timingCacheFile=times/kernels.cache \
    --duration=1 --iterations=50 --exportTimes="$result.part" > "$result.log" 2>&1 ||
    { echo "error: trtexec failed: see $result.log" >&2; exit 1; }
  mv "$result.part" "$result.json"
done
"""


def script(precision: str) -> bytes:
    flag = "" if precision == "fp32" else f"--{precision}"
    return _SCRIPT.replace("@PRECISION@", flag).replace("@GRAPHS@", PROBE_GRAPHS).encode()


def read_device(probes: Path, graph: str, precision: str) -> tuple[Target, Conditions]:
    """The target and conditions in which the script timed `graph`."""
    log = _result(probes, graph, ".log")
    text = log.read_text(errors="replace")
    device = re.search(r"Selected Device: *(.+)", text)
    version = re.search(r"TensorRT version: *([\d.]+)", text)
    if not device or not version:
        raise Nas3dError(f"{log} does not name the device and TensorRT's version")
    mode = read_power_mode((probes / TIMES / "state.txt").read_text(errors="replace"))
    conditions = Conditions(power_mode=mode, versions={TENSORRT: version[1]})
    return Target(TENSORRT, device[1].strip(), precision, 1), conditions


def read_times(probes: Path, graph: str) -> list[float]:
    """Milliseconds of each of `graph`'s runs, copies to and from the GPU included."""
    path = _result(probes, graph, ".json")
    try:
        times = [float(run["latencyMs"]) for run in json.loads(path.read_bytes())]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise Nas3dError(f"{path} is not what trtexec --exportTimes writes: {error!r}") from error
    if not (times and np.isfinite(times).all() and min(times) > 0):
        raise Nas3dError(f"{path} holds no usable times: delete it and run {TRTEXEC_SCRIPT} again")
    return times


def _result(probes: Path, graph: str, suffix: str) -> Path:
    if not (path := (probes / TIMES / graph).with_suffix(suffix)).exists():
        raise Nas3dError(f"{path} is missing: run {TRTEXEC_SCRIPT} on the device until it ends")
    return path
