"""The one exception that users are meant to read."""

from collections.abc import Iterator
from contextlib import contextmanager

INSTALL_TRAIN = "pip install '.[train]'"
ASK_DOCTOR = "`nas3d doctor` gives the command for this machine"
TRAIN_EXTRA = {"torch", "jinja2", "matplotlib", "onnx", "safetensors", "skimage", "tensorboard"}


class Nas3dError(Exception):
    """Bad input or an unmet request. The message names the file or field, and the cause."""


class NotInstalled(Nas3dError):
    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(cause, advice)
        self.cause = cause

    def __str__(self) -> str:
        return ". ".join(self.args)


@contextmanager
def needing_train_extra(feature: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in TRAIN_EXTRA:
            raise
        raise NotInstalled(
            f"{feature} needs {error.name}", f"In a clone of nas3d, run: {INSTALL_TRAIN}"
        ) from error
