"""A pretrained timm encoder, as a source of features at 1/4 size."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from nas3d.errors import Nas3dError
from nas3d.search_spaces.stereo_ops import resize, sizes
from nas3d.space import Width, conv_norm

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


class PretrainedFeatures(nn.Module):
    """The sum of the encoder's maps, each projected to `width`. Views are from -1 to 1."""

    def __init__(self, name: str, weights: str, width: Width) -> None:
        super().__init__()
        self.name, self.weights = name, weights
        self.encoder = _create(name)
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
        file = self.weights or _download(self.name, self.encoder.pretrained_cfg.get("hf_hub_id"))
        if Path(file).suffix != ".safetensors" or not Path(file).is_file():
            raise Nas3dError(f"{file} must be a safetensors file with the weights of {self.name}")
        try:
            source = _create(self.name, pretrained=True, pretrained_cfg_overlay={"file": file})
        except Exception as error:  # safetensors and timm have no common type of error
            raise Nas3dError(f"{file} does not hold the weights of {self.name}") from error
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


def _create(name: str, **options: Any) -> Any:
    try:
        import timm
    except ModuleNotFoundError as error:
        raise Nas3dError("an encoder needs timm. In a clone, run: pip install '.[timm]'") from error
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


def _download(name: str, repository: str | None) -> str:
    from huggingface_hub import hf_hub_download

    advice = "name a local file, as in space_options={encoder: NAME, weights: FILE.safetensors}"
    if not repository:
        raise Nas3dError(f"timm knows no pretrained weights for {name}: {advice}")
    try:
        return hf_hub_download(repository, "model.safetensors")
    except Exception as error:  # the hub's client has many types of error
        raise Nas3dError(f"the weights of {name} cannot be downloaded: {advice}") from error
