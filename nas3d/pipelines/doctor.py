"""`nas3d.doctor`: what this machine can run, and the command that adds the rest."""

from __future__ import annotations

import platform
from importlib.util import find_spec
from typing import Any

from nas3d.errors import INSTALL_TRAIN, TRAIN_EXTRA, NotInstalled
from nas3d.runtime import hardware
from nas3d.runtime.backends import FASTEST_FIRST, TENSORRT, conditions, local_target, obstacle


def doctor() -> dict[str, Any]:
    backends = {}
    for name in FASTEST_FIRST:
        if error := obstacle(name):
            backends[name] = {
                "ready": False,
                "reason": error.cause if isinstance(error, NotInstalled) else str(error),
                "command": _command(name),
            }
        else:
            backends[name] = {"ready": True, **conditions(local_target(name))["versions"]}
    training: dict[str, Any] = {"ready": True}
    if missing := sorted(name for name in TRAIN_EXTRA if find_spec(name) is None):
        training = {
            "ready": False,
            "reason": f"needs {', '.join(missing)}",
            "command": INSTALL_TRAIN,
        }
    return {
        "python": platform.python_version(),
        "processor": hardware.processor(),
        "gpu": hardware.gpu(),
        "jetson_linux": hardware.jetson_linux(),
        "power_mode": hardware.power_mode(),
        "default_backend": local_target().backend,
        "backends": backends,
        "training": training,
    }


def _command(backend: str) -> str:
    """What adds `backend`. Nothing does, where it needs a GPU that is not there."""
    if not backend.endswith("-cpu") and not hardware.gpu():
        return ""
    if hardware.jetson_linux():
        return "sh deploy/jetson_install.sh" if backend == TENSORRT else ""
    return {
        TENSORRT: "pip install '.[tensorrt]'",
        "onnxruntime-cuda": "pip uninstall -y onnxruntime && pip install onnxruntime-gpu",
    }.get(backend, INSTALL_TRAIN)
