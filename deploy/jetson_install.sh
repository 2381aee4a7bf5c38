#!/bin/sh
# Installs nas3d without torch on a Jetson, beside JetPack's own TensorRT.
#   sh deploy/jetson_install.sh [VENV]
set -eu
clone=$(cd "$(dirname "$0")/.." && pwd)
venv=${1:-$clone/.venv}
release=${TEGRA_RELEASE:-/etc/nv_tegra_release}

fail() { echo "error: $1" >&2; exit 1; }

[ -e "$release" ] || fail "$release is missing, so this is no Jetson: run pip install '.[tensorrt]'"
linux=$(sed -n '1s/^# R\([0-9]*\).*/\1/p' "$release")
[ -n "$linux" ] || fail "$release does not name a Jetson Linux release"
[ "$linux" -ge 36 ] || fail "JetPack 5 and older have no Python 3.10: use trtexec (deploy/jetson.md)"
if [ "$linux" -eq 36 ]; then cuda='cuda-python>=12.6.1,<12.7'; else cuda='cuda-bindings>=13,<14'; fi

"${PYTHON:-python3}" -m venv --system-site-packages "$venv"
"$venv/bin/pip" install "$clone" "$cuda"
"$venv/bin/nas3d" doctor
"$venv/bin/python" -c 'import nas3d, sys; sys.exit(not nas3d.doctor()["backends"]["tensorrt"]["ready"])' ||
  fail "TensorRT does not run here; its line above gives the cause"
echo "Before each use, run: . $venv/bin/activate"
