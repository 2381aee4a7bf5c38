"""A rig's geometry: from raw views to rectified ones, and from disparity to metres."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import cv2
import numpy as np

from nas3d.errors import Nas3dError

_CENTRAL = (0.43, 0.57)  # where a principal point lies, as shares of its image
_SHORTEST_FOCAL = 0.12  # as a share of the width: a view of 153 degrees
log = logging.getLogger("nas3d")


@dataclass(frozen=True, eq=False)
class Lens:
    matrix: np.ndarray
    distortion: np.ndarray
    fisheye: bool

    def maps(
        self, turn: np.ndarray, projection: np.ndarray, size: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        model = cv2.fisheye if self.fisheye else cv2
        arguments = (self.matrix, self.distortion, turn, projection[:, :3], tuple(size)[::-1])
        return model.initUndistortRectifyMap(*arguments, cv2.CV_16SC2)


@dataclass(frozen=True, eq=False)
class Calibration:
    """What a file says. It has `projections`, or else a `pose`, or else only a `focal`."""

    source: str
    baseline_m: float
    size: tuple[int, int] | None = None
    focal: float | None = None
    lenses: tuple[Lens, Lens] | None = None
    """If the views are raw."""
    pose: tuple[np.ndarray, np.ndarray] | None = None
    """The rotation and translation from the left camera's frame to the right one's."""
    turns: tuple[np.ndarray, np.ndarray] | None = None
    projections: tuple[np.ndarray, np.ndarray] | None = None
    """The rectified cameras' matrices."""
    principal: np.ndarray | None = None
    """With `focal`; by default the views' centre."""
    first_is_right: bool = False
    """Whether the file lists the right camera first. The fields here have the left one first."""
    other_sizes: tuple[Calibration, ...] = ()

    def rig(
        self, size: Sequence[int], resized: bool = False, rectified: bool = False, zoom: float = 1
    ) -> Rig:
        """For views of `size`. They may be `resized` from the calibration's, or `rectified`.

        A `zoom` below 1 keeps more of raw views.
        """
        height, width = size
        if self.other_sizes:
            nearest = min((self, *self.other_sizes), key=lambda each: each._unlike(height, width))
            return replace(nearest, other_sizes=()).rig(size, resized, rectified, zoom)
        if self.focal is not None:
            self._require_pixels(self.focal, width)
            x, y = (width / 2 - 0.5, height / 2 - 0.5) if self.principal is None else self.principal
            if not (0 <= x < width and 0 <= y < height):
                raise Nas3dError(f"--principal {x:g},{y:g} is outside these {height}x{width} views")
            matrix = np.array([[self.focal, 0, x], [0, self.focal, y], [0, 0, 1]])
            return Rig((height, width), self.baseline_m, (matrix, matrix))
        fitted = self._at(height, width, resized)
        self._require_pixels(fitted._matrices[0][0, 0], width)
        if fitted.projections is None:
            if rectified and not self._is_rectified():
                raise Nas3dError(
                    f"{self.source} does not say how the views were rectified (it has no "
                    "projection matrices): give their focal length with --focal"
                )
            fitted = fitted._aligned(height, width)
        assert fitted.projections
        lenses = None if rectified else fitted.lenses
        left, right = (
            p[:, :3] @ np.diag([zoom, zoom, 1]) if lenses else p for p in fitted.projections
        )
        return Rig((height, width), self.baseline_m, (left, right), lenses, fitted.turns)

    def _unlike(self, height: int, width: int) -> tuple[float, int]:
        rows, columns = self.size or (height, width)
        return round(abs(columns / rows - width / height), 2), abs(columns - width)

    @property
    def _matrices(self) -> Sequence[np.ndarray]:
        return [lens.matrix for lens in self.lenses or ()] or self.projections or ()

    def _require_pixels(self, focal: float, width: int) -> None:
        if focal < _SHORTEST_FOCAL * width:
            raise Nas3dError(
                f"{self.source} gives a focal length of {focal:g} px for views {width} px wide, "
                "which looks like millimetres: divide it by the pixel's size in millimetres"
            )

    def _is_rectified(self) -> bool:
        """Whether rectifying would change nothing."""
        assert self.lenses and self.pose
        rotation, translation = self.pose
        return (
            np.allclose(self._matrices[0], self._matrices[1])
            and not any(lens.fisheye or lens.distortion.any() for lens in self.lenses)
            and np.allclose(rotation, np.eye(3))
            and not translation[1:].any()
        )

    def _at(self, height: int, width: int, resized: bool) -> Calibration:
        if self.size is None:
            matrix = np.mean([each[:, :3] for each in self._matrices], axis=0)
            shares = matrix[:2, 2] / (width, height)
            if not all(_CENTRAL[0] < share < _CENTRAL[1] for share in shares):
                raise Nas3dError(
                    f"{self.source} seems made for views of about {2 * matrix[1, 2]:.0f}x"
                    f"{2 * matrix[0, 2]:.0f}, and these are {height}x{width}: calibrate at this "
                    "size, or add image_width and image_height to the file"
                )
        if self.size is None or self.size == (height, width):
            return self
        made_for = "{} is for views of {}x{}".format(self.source, *self.size)
        if not resized:
            raise Nas3dError(
                f"{made_for}, and these are {height}x{width}. If they were only resized, not "
                "cropped, pass --resized; otherwise calibrate at this size"
            )
        log.info("%s, so it is rescaled to %dx%d", made_for, height, width)
        return self.resized(height, width)

    def resized(self, height: int, width: int) -> Calibration:
        assert self.size
        x, y = width / self.size[1], height / self.size[0]
        scale = np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])
        return self.transformed(scale, (height, width))

    def transformed(self, matrix: np.ndarray, size: tuple[int, int]) -> Calibration:
        """For views of `size`, to whose pixels the 3x3 `matrix` takes this calibration's."""
        changes: dict = {"size": size}
        if self.lenses:
            changes["lenses"] = [replace(lens, matrix=matrix @ lens.matrix) for lens in self.lenses]
        if self.projections:
            changes["projections"] = [matrix @ each for each in self.projections]
        return replace(self, **changes)

    def _aligned(self, height: int, width: int) -> Calibration:
        """With rectified cameras that show no pixel from outside the raw views."""
        assert self.lenses and self.pose
        fisheye = self.lenses[0].fisheye
        # A fisheye sees too widely for one flat image, so its centre keeps its own scale.
        cameras = [
            part
            for lens in self.lenses
            for part in (lens.matrix, np.zeros(5) if fisheye else lens.distortion)
        ]
        rotation, translation = self.pose
        *turns, left, right = cv2.stereoRectify(
            *cameras, (width, height), rotation, translation.reshape(3, 1), alpha=0
        )[:4]  # type: ignore[call-overload]
        return replace(self, turns=(turns[0], turns[1]), projections=(left, right))


@dataclass(frozen=True, eq=False)
class Rig:
    size: tuple[int, int]
    baseline_m: float
    projections: tuple[np.ndarray, np.ndarray]
    lenses: tuple[Lens, Lens] | None = None
    turns: tuple[np.ndarray, np.ndarray] | None = None

    @cached_property
    def _maps(self) -> list[tuple[np.ndarray, np.ndarray]]:
        cameras = zip(self.lenses or (), self.turns or (), self.projections, strict=True)
        return [lens.maps(turn, projection, self.size) for lens, turn, projection in cameras]

    def rectify(self, views: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        if self.lenses is None:
            return views
        pairs = zip(views, self._maps, strict=True)
        edge = cv2.BORDER_REPLICATE
        return [cv2.remap(view, *maps, cv2.INTER_LINEAR, borderMode=edge) for view, maps in pairs]

    @cached_property
    def outside(self) -> np.ndarray | None:
        """The rectified left view's pixels that the raw one does not show, if there are any."""
        if self.lenses is None:
            return None
        places = self._maps[0][0]
        mask = np.asarray(((places < -1) | (places > self.size[::-1])).any(2))
        return mask if mask.any() else None

    def source_pixels(self) -> np.ndarray:
        """(4, H, W): the raw x and y of each rectified pixel, for the left view and the right."""
        if self.lenses is None:
            return np.tile(np.indices(self.size, np.float32)[::-1], (2, 1, 1))
        return np.concatenate([cv2.convertMaps(*maps, cv2.CV_32FC1) for maps in self._maps])

    def intrinsics(self) -> dict[str, float]:
        """Of the rectified left camera. Depth is fx * baseline_m / (disparity + offset_px)."""
        (fx, _, cx), (_, fy, cy) = self.projections[0][:2, :3].tolist()
        lens = {
            "width": self.size[1],
            "height": self.size[0],
            "fx": fx,
            "fy": fy,
            "cx": cx,
            "cy": cy,
        }
        return lens | {"baseline_m": float(self.baseline_m), "offset_px": self.offset_px}

    def rectify_points(self, points: np.ndarray, camera: int) -> np.ndarray:
        """Where (N, 2) pixels of the left (0) or right (1) raw view lie once it is rectified."""
        assert self.lenses and self.turns
        lens = self.lenses[camera]
        undistort: Any = cv2.fisheye.undistortPoints if lens.fisheye else cv2.undistortPoints
        ideal = {"R": self.turns[camera], "P": self.projections[camera][:, :3]}
        return undistort(points[:, None].astype(float), lens.matrix, lens.distortion, **ideal)[:, 0]

    @property
    def offset_px(self) -> float:
        """What the principal points add to a disparity."""
        return float(self.projections[1][0, 2] - self.projections[0][0, 2])

    def depth(self, disparity: np.ndarray | float, known: np.ndarray | None = None) -> np.ndarray:
        """Metres along the left camera's axis, where `known`: by default, where the rays meet."""
        parallax = np.asarray(disparity, np.float32) + np.float32(self.offset_px)
        depth = np.full_like(parallax, np.nan)
        scale = np.float32(self.projections[0][0, 0] * self.baseline_m)
        return np.divide(scale, parallax, out=depth, where=parallax > 0 if known is None else known)

    def points(self, depth: np.ndarray, keep: np.ndarray) -> np.ndarray:
        """(N, 3) metres, of the pixels to `keep`."""
        return np.compress(keep.ravel(), cv2.merge(self.coordinates(depth)).reshape(-1, 3), axis=0)

    def coordinates(self, depth: np.ndarray) -> list[np.ndarray]:
        """Each pixel's x (to the right), y (down) and z (ahead), in metres."""
        (fx, _, cx), (_, fy, cy) = self.projections[0][:2, :3].tolist()
        rows, columns = (np.arange(side, dtype=np.float32) for side in depth.shape)
        return [depth * ((columns - cx) / fx), depth * ((rows - cy) / fy)[:, None], depth]
