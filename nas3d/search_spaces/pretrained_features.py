"""Pretrained timm encoders, and one as a source of stereo features at 1/4 size."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from nas3d.errors import Nas3dError, needing_extra
from nas3d.search_spaces.stereo_ops import resize, sizes
from nas3d.space import Width, conv_norm

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
_HUB_FILE = "model.safetensors"
log = logging.getLogger("nas3d")


class PretrainedFeatures(nn.Module):
    """The sum of the encoder's maps, each projected to `width`. Views are from -1 to 1."""

    def __init__(self, name: str, weights: str, width: Width) -> None:
        super().__init__()
        self.name, self.weights = name, weights
        self.encoder = create_encoder(name)
        info, described = self.encoder.feature_info, self.encoder.pretrained_cfg
        self.used = [index for index, step in enumerate(info.reduction()) if step >= 4]
        self.projections = nn.ModuleList(
            conv_norm(info.channels()[index], width, 1, activation=None, gain=0.3)
            for index in self.used
        )
        self.channels_last = str(getattr(self.encoder, "output_fmt", "")).endswith("NHWC")
        self.mean, self.std = described.get("mean", [0.5] * 3), described.get("std", [0.5] * 3)

    def load_pretrained(self) -> None:
        """Only when training starts, so that nothing else downloads. Only safetensors are read."""
        source = create_encoder(self.name, self.weights or download_weights(self.name))
        self.encoder.load_state_dict(dict(source.named_parameters()), strict=False)

    def forward(self, views: Tensor) -> Tensor:
        mean, std = (views.new_tensor(values).view(3, 1, 1) for values in (self.mean, self.std))
        maps = self.encoder((views / 255 - mean) / std)
        height, width = (side // 4 for side in sizes(views)[2:])
        total: Any = 0
        for index, project in zip(self.used, self.projections, strict=True):
            found = maps[index].permute(0, 3, 1, 2) if self.channels_last else maps[index]
            total = total + resize(project(found), height, width)
        return total


def create_encoder(name: str, weights: str | None = None, **options: Any) -> Any:
    """A timm model that gives feature maps, with the safetensors file `weights` if there is one."""
    if weights is None:
        return _create(name, **options)
    if Path(weights).suffix != ".safetensors" or not Path(weights).is_file():
        raise Nas3dError(f"{weights} must be a safetensors file with the weights of {name}")
    try:
        return _create(name, pretrained=True, pretrained_cfg_overlay={"file": weights}, **options)
    except Exception as error:  # safetensors and timm have no common type of error
        raise Nas3dError(f"{weights} does not hold the weights of {name}") from error


def _timm() -> Any:
    with needing_extra("a pretrained encoder"):
        import timm

    return timm


def _create(name: str, **options: Any) -> Any:
    timm = _timm()
    if not timm.is_model(name):  # which also keeps out hub addresses, that would download at once
        raise Nas3dError(f"timm has no encoder named '{name}'")
    # Transformers are made for one image size, unless they are told otherwise.
    create: Any = timm.create_model
    for any_size in (
        {"dynamic_img_size": True, "dynamic_img_pad": True},
        {"strict_img_size": False},
        {},
    ):
        try:
            return create(name, features_only=True, exportable=True, **any_size, **options)
        except TypeError:
            if not any_size:
                raise
        except RuntimeError as error:
            raise Nas3dError(f"timm's {name} gives no feature maps: {error}") from error


def download_weights(name: str) -> str:
    """The file with the weights of timm's model `name`, which is fetched the first time."""
    described = _timm().get_pretrained_cfg(name)
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    advice = "name a local file, as in space_options={weights: FILE.safetensors}"
    if not (repository := described and described.hf_hub_id):
        raise Nas3dError(f"timm knows no pretrained weights for {name}: {advice}")
    if isinstance(kept := try_to_load_from_cache(repository, _HUB_FILE), str):
        return kept
    log.info("fetching the pretrained weights %s from Hugging Face, once", repository)
    try:
        return hf_hub_download(repository, _HUB_FILE)
    except Exception as error:  # the hub's client has many types of error
        raise Nas3dError(f"the weights of {name} cannot be downloaded: {advice}") from error
