"""PyTorch as a backend. This file imports it only when asked."""

from __future__ import annotations

from functools import partial
from typing import Any

from nas3d.backends.runner import Backend, Runner, Target
from nas3d.errors import NotInstalled, Unavailable, needing_extra


def _replay() -> Any:
    with needing_extra("the torch backend"):
        from nas3d.backends import torch_runner
    return torch_runner


def _require_cuda() -> None:
    torch = _replay().torch
    if torch.version.cuda is None:
        raise NotInstalled(f"torch {torch.__version__} is built without CUDA")
    try:
        torch.ones(1, device="cuda").neg().cpu()
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[0]
        raise Unavailable(f"torch {torch.__version__} cannot run on the GPU: {cause}") from error


def _open(device: str, model: bytes, target: Target) -> Runner:
    return _replay().TorchRunner(model, target, device)


def _versions() -> dict[str, str]:
    return {"torch": str(_replay().torch.__version__)}


CUDA = Backend(
    name="torch-cuda",
    alias="torch",
    on_gpu=True,
    precisions=("fp32", "fp16"),
    require=_require_cuda,
    versions=_versions,
    open=partial(_open, "cuda"),
)
CPU = Backend(
    name="torch-cpu",
    automatic=False,
    require=_replay,
    versions=_versions,
    open=partial(_open, "cpu"),
)
