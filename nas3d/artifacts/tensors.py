"""Tensors on disk: safetensors with a checksum. Nothing is ever pickled."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from nas3d.artifacts.files import write_atomically
from nas3d.errors import Nas3dError


def tensor_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    return safetensors.torch.save(plain, {"sha256": _digest(plain)})


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    write_atomically(path, tensor_bytes(tensors))


def load_tensors(path: Path) -> dict[str, Tensor]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            expected = (file.metadata() or {}).get("sha256")
    except safetensors.SafetensorError as error:
        raise Nas3dError(f"{path} is damaged: {error}") from error
    if _digest(tensors) != expected:
        raise Nas3dError(f"{path} is damaged: its checksum does not match")
    return tensors


def save_groups(path: Path, groups: Mapping[str, Mapping[str, Tensor]]) -> None:
    flat = {
        f"{group}/{name}": t for group, tensors in groups.items() for name, t in tensors.items()
    }
    save_tensors(path, flat)


def load_groups(path: Path) -> dict[str, dict[str, Tensor]]:
    groups: dict[str, dict[str, Tensor]] = {}
    for key, tensor in sorted(load_tensors(path).items()):
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = tensor
    return groups


def _digest(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
