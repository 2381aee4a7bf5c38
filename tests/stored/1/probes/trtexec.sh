#!/bin/sh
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
  *) flags=" --useCudaGraph --useSpinWait" ;;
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

for graph in graphs/*.onnx; do
  result=times/$(basename "$graph" .onnx)
  [ -e "$result.json" ] && continue
  echo "timing $graph" >&2
  # shellcheck disable=SC2086
  "$trtexec" --onnx="$graph" $flags --exposeDMA --timingCacheFile=times/kernels.cache \
    --duration=1 --iterations=50 --exportTimes="$result.part" > "$result.log" 2>&1 ||
    { echo "error: trtexec failed: see $result.log" >&2; exit 1; }
  mv "$result.part" "$result.json"
done
