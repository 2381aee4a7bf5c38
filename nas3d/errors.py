"""The one exception that users are meant to read."""

from collections.abc import Iterator
from contextlib import contextmanager

MAX_PIXELS = 1 << 26  # of one image
TRAIN_EXTRA = {"torch", "jinja2", "matplotlib", "onnx", "safetensors", "skimage", "tensorboard"}


class Nas3dError(Exception):
    """Bad input or an unmet request. The message names the file or field, and the cause."""


@contextmanager
def needing_train_extra(feature: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in TRAIN_EXTRA:
            raise
        raise Nas3dError(
            f"{feature} needs {error.name}. In a clone of nas3d, run: pip install '.[train]'"
        ) from error
