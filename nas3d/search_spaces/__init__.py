"""The shipped spaces by name, and users' own as `file.py:Name`."""

from __future__ import annotations

import runpy
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from nas3d.errors import Nas3dError
from nas3d.search_spaces.elastic_stereo import ElasticStereo
from nas3d.space import Space

SHIPPED: dict[str, Callable[[], nn.Module]] = {"elastic_stereo": ElasticStereo}


def load_space(reference: str, seed: int = 0) -> Space:
    """The space with fresh weights."""
    name, make = (reference, SHIPPED[reference]) if reference in SHIPPED else _from_file(reference)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return Space(make(), name)


def _from_file(reference: str) -> tuple[str, Callable[[], nn.Module]]:
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py"):
        raise Nas3dError(
            f"unknown space '{reference}': name one of {', '.join(SHIPPED)}, or FILE.py:ClassName"
        )
    if not Path(file).is_file():
        raise Nas3dError(f"{file} does not exist, and should define the space {name}")
    make = runpy.run_path(file).get(name)
    if not callable(make):
        raise Nas3dError(f"{file} defines no class or function named '{name}'")
    return name, make
