"""The one exception that users are meant to read."""

from collections.abc import Iterator
from contextlib import contextmanager

INSTALL_TRAIN = "pip install '.[train]'"
TRAIN_EXTRA = {"torch", "onnx", "safetensors", "skimage", "tensorboard", "timm"}
CT_EXTRA = {
    "charset_normalizer",
    "jinja2",
    "matplotlib",
    "nibabel",
    "pydicom",
    "python_calamine",
    "scipy",
    "SimpleITK",
    "sklearn",
}
_EXTRAS = {"train": TRAIN_EXTRA, "ct": CT_EXTRA, "bags": {"rosbags"}}


class Nas3dError(Exception):
    """Bad input or an unmet request. The message names the file or field, and the cause."""


class Unavailable(Nas3dError):
    """This machine cannot do something, for a `cause` that a `command` may mend."""

    def __init__(self, cause: str, command: str = "") -> None:
        super().__init__(cause, command)
        self.cause, self.command = cause, command

    def __str__(self) -> str:
        return self.cause + (f". In a clone of nas3d, run: {self.command}" if self.command else "")


class NotInstalled(Unavailable):
    """It is absent, rather than broken."""


@contextmanager
def needing_extra(feature: str) -> Iterator[None]:
    """Turns a failed import of an extra's package into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        for extra, packages in _EXTRAS.items():
            if (error.name or "").partition(".")[0] in packages:
                command = f"pip install '.[{extra}]'"
                raise NotInstalled(f"{feature} needs {error.name}", command) from error
        raise
