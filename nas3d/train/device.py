"""Where, and in what precision, a run trains."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nas3d.errors import Nas3dError
from nas3d.train.config import Config
from nas3d.train.task import Task


def pick_device(config: Config) -> torch.device:
    if config.device == "cuda" and not torch.cuda.is_available():
        raise Nas3dError("device=cuda, but torch finds no CUDA device here")
    use_cuda = config.device != "cpu" and torch.cuda.is_available()
    return torch.device("cuda" if use_cuda else "cpu")


def pick_precision(config: Config, task: Task, device: torch.device) -> str:
    if config.precision != "auto":
        return config.precision
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = task.bf16_on_cpu and torch.cpu._is_avx512_bf16_supported()
    return "bf16" if native else "fp32"


@contextmanager
def torch_threads(count: int | None) -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(count or previous)
    try:
        yield
    finally:
        torch.set_num_threads(previous)
