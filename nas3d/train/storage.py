"""A run's tensors on disk, and the finished run opened again."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from nas3d.artifacts.files import write_atomically
from nas3d.artifacts.run import RECORD, SAMPLES, SHIPPED_RUN, WEIGHTS, Record, read_scores
from nas3d.errors import Nas3dError
from nas3d.search_spaces import SHIPPED, load_space
from nas3d.space import Space
from nas3d.tasks.task import Batch, Samples, Task
from nas3d.train.config import parse_config


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    write_atomically(path, safetensors.torch.save(plain, {"sha256": _digest(plain)}))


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


def _digest(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def save_samples(run: Path, samples: Samples) -> None:
    tensors = {
        f"{part}.{index:06}.{name}": tensor
        for part, batches in vars(samples).items()
        for index, batch in enumerate(batches)
        for name, tensor in batch.items()
    }
    save_tensors(run / SAMPLES, tensors)


def load_samples(run: Path) -> Samples:
    parts: dict[str, dict[str, Batch]] = {}
    for key, tensor in sorted(load_tensors(run / SAMPLES).items()):
        part, index, name = key.split(".")
        parts.setdefault(part, {}).setdefault(index, {})[name] = tensor
    return Samples(**{part: list(batches.values()) for part, batches in parts.items()})


def check_space(space: Space, stored: Mapping[str, Any], source: Path) -> None:
    if stored.get("fingerprint") != space.fingerprint:
        raise Nas3dError(
            f"{source} belongs to another space: {stored.get('name')} {stored.get('fingerprint')}, "
            f"not {space.name} {space.fingerprint}"
        )


@dataclass(frozen=True, repr=False)
class TrainedRun:
    record: Record
    task: Task
    space: Space
    samples: Samples
    scores: list[dict[str, Any]]

    @classmethod
    def open(cls, run: Path = SHIPPED_RUN, space_reference: str | None = None) -> TrainedRun:
        """`space_reference` says where a user's own space is, if not where it was in training."""
        record = Record.load(run)
        scores = read_scores(run)
        if not (run / WEIGHTS).exists() or len(scores) < record.plan["scored_subnets"]:
            raise Nas3dError(f"{run} is not finished: run its search command again to resume it")
        config, task = parse_config(record.config, str(run / RECORD))
        if space_reference is None and config.space not in SHIPPED:
            # A run is data. It can name code that was here before it, but never bring its own.
            file = Path(config.space)
            if str(file.resolve()) != config.space or file.is_relative_to(run.resolve()):
                raise Nas3dError(f"{run} needs its space's code: pass --space FILE.py:ClassName")
        space = load_space(space_reference or config.space)
        check_space(space, record.space, run)
        space.supernet.load_state_dict(load_tensors(run / WEIGHTS))
        # The package carries no data, so the shipped run is calibrated on procedural scenes.
        samples = task.samples() if run == SHIPPED_RUN else load_samples(run)
        return cls(record, task, space, samples, scores)
