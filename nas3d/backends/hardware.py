"""What this machine is."""

from __future__ import annotations

import ctypes
import platform
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

from nas3d.errors import NotInstalled, Unavailable

_NO_DEVICE, _STUB_LIBRARY = 100, 34
_TEGRA_RELEASE = Path("/etc/nv_tegra_release")


@cache
def processor() -> str:
    linux = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", linux.read_text()) if linux.exists() else None
    return model[1] if model else platform.processor() or platform.machine()


@cache
def _ask_driver() -> tuple[int, str]:
    """The CUDA driver's status, and its first device's name. No package is needed."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if platform.system() == "Windows" else "libcuda.so.1")
    except OSError:
        return _NO_DEVICE, ""
    name = ctypes.create_string_buffer(256)
    return driver.cuInit(0) or driver.cuDeviceGetName(name, len(name), 0), name.value.decode()


def gpu() -> str | None:
    return _ask_driver()[1] or None


def require_gpu(needed_by: str) -> None:
    if gpu():
        return
    if (status := _ask_driver()[0]) in (_NO_DEVICE, _STUB_LIBRARY):
        raise NotInstalled(f"{needed_by} needs an NVIDIA GPU and its driver, and there is none")
    raise Unavailable(f"the NVIDIA driver is installed, but fails with CUDA error {status}")


def jetson_linux() -> int | None:
    """On a Jetson, the major version of its Linux: 35 is JetPack 5, and 36 is JetPack 6."""
    release = re.search(r"R(\d+)", _TEGRA_RELEASE.read_text()) if _TEGRA_RELEASE.exists() else None
    return int(release[1]) if release else None


def power_mode() -> str | None:
    """A Jetson's, which can change its speed severalfold."""
    if not shutil.which("nvpmodel"):
        return None
    query = subprocess.run(["nvpmodel", "-q"], capture_output=True, text=True, check=False)
    return read_power_mode(query.stdout)


def read_power_mode(nvpmodel_output: str) -> str | None:
    mode = re.search(r"Power Mode: *(.+)", nvpmodel_output)
    return mode[1].strip() if mode else None
