"""`nas3d.doctor`: what this machine can run, and the command that adds the rest."""

from __future__ import annotations

import json
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import TypedDict, cast

from nas3d.backends import hardware
from nas3d.backends.registry import BACKENDS, backend_named, default_backend, unavailable_reason
from nas3d.backends.runner import Backend
from nas3d.errors import INSTALL_TRAIN, TRAIN_EXTRA, NotInstalled, Unavailable


class State(TypedDict, total=False):
    """A backend that is ready has its libraries' versions here too."""

    ready: bool
    installed: bool
    reason: str
    command: str


class Checkup(TypedDict):
    python: str
    processor: str
    gpu: str | None
    jetson_linux: int | None
    power_mode: str | None
    default_backend: str | None
    """None if it is broken."""
    backends: dict[str, State]
    training: State


def doctor() -> Checkup:
    """Each backend is tried in a process of its own, as a broken library can abort."""
    with ThreadPoolExecutor() as pool:
        states = dict(zip((b.name for b in BACKENDS), pool.map(_isolated, BACKENDS), strict=True))

    def reason_of(backend: Backend) -> Unavailable | None:
        if (state := states[backend.name])["ready"]:
            return None
        return (Unavailable if state["installed"] else NotInstalled)(state["reason"])

    try:
        default = default_backend(reason_of).name
    except Unavailable:
        default = None
    training = State(ready=True)
    if missing := sorted(name for name in TRAIN_EXTRA if find_spec(name) is None):
        training = _refused(NotInstalled(f"needs {', '.join(missing)}", INSTALL_TRAIN))
    return Checkup(
        python=platform.python_version(),
        processor=hardware.processor(),
        gpu=hardware.gpu(),
        jetson_linux=hardware.jetson_linux(),
        power_mode=hardware.power_mode(),
        default_backend=default,
        backends=states,
        training=training,
    )


def state_of(backend: Backend) -> State:
    if reason := unavailable_reason(backend):
        return _refused(reason)
    return cast(State, {"ready": True, **backend.versions()})


def _refused(reason: Unavailable) -> State:
    installed = not isinstance(reason, NotInstalled)
    return State(ready=False, installed=installed, reason=reason.cause, command=reason.command)


def _isolated(backend: Backend) -> State:
    if backend.on_gpu and not hardware.gpu():  # no library is loaded to find that out
        return state_of(backend)
    child = subprocess.run(
        [sys.executable, "-m", __name__, backend.name], capture_output=True, text=True, check=False
    )
    if child.returncode == 0:
        return json.loads(child.stdout.splitlines()[-1])
    *_, last = child.stderr.strip().splitlines() or [f"exit status {child.returncode}"]
    return _refused(Unavailable(f"{backend.name} crashes on this machine: {last}"))


if __name__ == "__main__":
    print(json.dumps(state_of(backend_named(sys.argv[1]))))
