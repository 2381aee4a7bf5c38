"""Grad-CAM (Selvaraju et al., ICCV 2017) at any layer of a bundle's network."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from nas3d.artifacts.bundle import ARCH, WEIGHTS
from nas3d.artifacts.files import read_json
from nas3d.artifacts.tensors import load_tensors
from nas3d.ct.cam.geometry import Geometry
from nas3d.ct.cam.tracing import GeometryTracer
from nas3d.ct.heads import Head
from nas3d.ct.model import CtModel
from nas3d.errors import Nas3dError
from nas3d.search_spaces import SHIPPED, load_space
from nas3d.search_spaces.ct_families import ON_SLICES
from nas3d.search_spaces.ct_ops import Mirrored, merge_mirrored


def rebuild(model: CtModel, head: Head, space_reference: str | None) -> nn.Module:
    """The bundle's network, or the leading one of `head`'s ensemble."""
    bundle, manifest = model.bundle, cast(Mapping[str, Any], model.manifest)
    if "space_arguments" in manifest:
        return _leading(manifest, load_tensors(bundle.folder / WEIGHTS), model.heads.index(head))
    if space_reference is None and manifest["space"]["name"] not in SHIPPED:
        raise Nas3dError(f"{bundle.folder} needs its space's code: pass --space FILE.py:ClassName")
    arguments = {"classes": len(model.classes), "size": manifest["preprocessing"]["size"]}
    space = load_space(space_reference or manifest["space"]["name"], arguments)
    space = space.as_stored(manifest["space"], bundle.folder)
    arch = read_json(bundle.folder / ARCH, {"arch": dict})["arch"]
    return space.restore(arch, load_tensors(bundle.folder / WEIGHTS))


def _leading(manifest: Mapping[str, Any], weights: Mapping[str, Tensor], finding: int) -> nn.Module:
    arch = manifest.get("findings", [manifest])[finding]["members"][0]
    if arch["family"] in ON_SLICES:
        raise Nas3dError(
            "this model's layers see single slices, so it has no Grad-CAM: omit --layer"
        )
    space = load_space("ct_families", manifest["space_arguments"] | {"mirrored": False})
    prefix = f"findings.{finding}.members.0."
    own = {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}
    return space.restore(space.smallest() | arch, own)


def grad_cam(
    network: nn.Module, volume: np.ndarray, index: int, layer: str, mirrored: bool
) -> tuple[np.ndarray, Geometry]:
    """(d, h, w): the layer's channels, each weighted by its whole pull towards class `index`."""
    outputs: dict[nn.Module, Tensor] = {}

    def keep(module: nn.Module, _: object, output: object) -> None:
        if isinstance(output, Tensor) and output.ndim == 5:
            outputs[module] = output

    hooks = [module.register_forward_hook(keep) for module in network.modules()]
    try:
        whole = Mirrored(network) if mirrored else network
        with GeometryTracer(start := torch.from_numpy(volume).requires_grad_()) as tracer:
            logits = whole(start)[0][0]
    finally:
        for hook in hooks:
            hook.remove()
    layers = {
        name.removeprefix("body."): module
        for name, module in network.named_modules()
        if module in outputs
    }
    if layer not in layers:
        main = ", ".join(name for name in layers if name.count(".") < 3)
        raise Nas3dError(f"unknown layer '{layer}'; the main layers are {main}")
    features = outputs[layers[layer]]
    (pull,) = torch.autograd.grad(logits[index] - logits.mean(), features)
    maps = (len(pull) * pull.sum((2, 3, 4), keepdim=True) * features).sum(1, keepdim=True).detach()
    return (merge_mirrored(maps) if mirrored else maps)[0, 0].numpy(), tracer.geometry(
        features, mirrored
    )
