"""How a surface of a procedural scene looks from each camera."""

from __future__ import annotations

import math
from collections.abc import Sequence

import cv2
import numpy as np

from nas3d.stereo.scenes.textures import patches


class _Placed:
    """An image laid on a surface: turned, stretched and mirrored at its borders."""

    def __init__(self, rng: np.random.Generator, images: Sequence[np.ndarray], zoom: float) -> None:
        self.image = images[int(rng.integers(len(images)))]
        angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.6 else rng.integers(4) * np.pi / 2
        stretch = zoom * np.exp(rng.uniform(-0.7, 0.5) + rng.normal(0, 0.25, 2))
        turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        origin = rng.random(2) * self.image.shape[1::-1]
        self.placement = np.column_stack([turn * stretch, origin]).tolist()

    def __call__(self, across: np.ndarray, down: np.ndarray) -> np.ndarray:
        x, y = (a * across + (b * down + origin) for a, b, origin in self.placement)
        return cv2.remap(self.image, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


class Material:
    """A tinted texture. Shadows and paint make edges that are not depth's; gloss lies elsewhere."""

    def __init__(
        self,
        rng: np.random.Generator,
        textures: Sequence[np.ndarray],
        palette: np.ndarray,
        shiny: bool,
        plain_share: float,
    ) -> None:
        self.texture = _Placed(rng, textures, 1)
        plain = rng.random() < (0.75 if shiny else plain_share)
        contrast = rng.uniform(0.01, 0.15) if plain else rng.uniform(0.25, 1.2)
        mix = contrast * (np.eye(3)[rng.permutation(3)] + rng.normal(0, 0.08, (3, 3)))
        colour = palette[rng.integers(len(palette))] + rng.normal(0, rng.choice((6, 35)), 3)
        self.tint = np.column_stack([mix, colour.clip(12, 245) - mix.sum(1) * 120])

        self.patches = _Placed(rng, patches(), 0.8) if rng.random() < 0.35 + 0.5 * shiny else None
        if rng.random() < 0.6:  # a shadow
            self.patch_tint = np.eye(3, 4) * rng.uniform(0.2, 0.8)
        else:
            kept = rng.random()
            paint = (1 - kept) * (rng.uniform(0, 255) + rng.normal(0, 30, 3))
            self.patch_tint = np.column_stack([kept * np.eye(3), paint])

        self.reflection = _Placed(rng, textures, 0.5) if shiny else None
        self.gloss = rng.uniform(0.03, 0.45) * (0.3 + 0.7 * plain)
        self.panes = rng.random() < 0.5  # only the patches reflect
        self.parallax = rng.uniform(1, 25), rng.normal(0, 0.06)

    def look(self, across: np.ndarray, down: np.ndarray, view: int) -> np.ndarray:
        base = pixels = cv2.transform(self.texture(across, down), self.tint)
        if self.patches:
            pixels = cv2.transform(base, self.patch_tint)
        if self.reflection:
            shift = view * (self.parallax[0] + self.parallax[1] * down)
            mirrored = self.reflection(across - shift, down)
            pixels = cv2.addWeighted(pixels, 1, mirrored, self.gloss, -100 * self.gloss)
            if not self.panes:
                base = cv2.addWeighted(base, 1, mirrored, self.gloss, -100 * self.gloss)
        if not self.patches:
            return pixels
        share = self.patches(across, down)
        return cv2.blendLinear(pixels, base, share, 1 - share)
