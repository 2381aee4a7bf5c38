"""The shipped spaces by name, and users' own as `file.py:Name`."""

from __future__ import annotations

import inspect
import runpy
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nas3d.errors import Nas3dError
from nas3d.search_spaces import covidnet3d, ct_baselines
from nas3d.search_spaces.compact_ct import CompactCt
from nas3d.search_spaces.ct_families import CtFamilies
from nas3d.search_spaces.easnet import EASNet
from nas3d.search_spaces.elastic_stereo import ElasticStereo
from nas3d.search_spaces.fadnetpp import FADNetPP
from nas3d.space import Space

SHIPPED: dict[str, Callable[..., nn.Module]] = {
    "elastic_stereo": ElasticStereo,
    "easnet": EASNet,
    "fadnetpp": FADNetPP,
    "ct_families": CtFamilies,
    "compact_ct": CompactCt,
    "covidnet3d_s": partial(covidnet3d.CovidNet3D, covidnet3d.SMALL),
    "covidnet3d_l": partial(covidnet3d.CovidNet3D, covidnet3d.LARGE),
    "resnet3d101": ct_baselines.resnet3d101,
    "densenet3d121": ct_baselines.densenet3d121,
    "mc3_18": ct_baselines.mc3_18,
}


def load_space(reference: str, arguments: Mapping[str, Any], seed: int = 0) -> Space:
    """The space with fresh weights, built with its task's `arguments`."""
    name, make = (reference, SHIPPED[reference]) if reference in SHIPPED else _from_file(reference)
    try:
        inspect.signature(make).bind(**arguments)
    except TypeError as error:
        raise Nas3dError(
            f"the space {name} is not one for this task and these options: {error}"
        ) from error
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return Space(make(**arguments), name)


def _from_file(reference: str) -> tuple[str, Callable[..., nn.Module]]:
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
