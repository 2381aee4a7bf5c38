"""Synthetic chest phantoms, with a lesion at a known place or without one."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from scipy import ndimage

from nas3d.ct.scans.nifti import write_nifti
from nas3d.ct.scans.scan import Scan

CLASSES = ("healthy", "lesion")
SHAPE = (32, 40, 48)
SPACING_MM = (8.0, 6.0, 7.0)


def phantom(rng: np.random.Generator, lesion: bool, small: bool = False) -> tuple[Scan, np.ndarray]:
    """A chest in HU, with lungs, vessels, a heart and a spine, and the mask of its lesion.

    A `small` lesion is 15 to 24 mm wide rather than about 60, and its scan has finer voxels.
    """
    sides, fineness = np.multiply(SHAPE, SPACING_MM), 1.5 if small else 1
    shape = [round(fineness * count) for count in SHAPE]
    grid = np.meshgrid(*(np.linspace(-s / 2, s / 2, n) for s, n in zip(sides, shape, strict=True)),
                       indexing="ij", sparse=True)  # fmt: skip
    zoom = rng.uniform(0.88, 1, 3)

    def ellipsoid(centre: np.ndarray | tuple[float, ...], radii: tuple[float, ...]) -> np.ndarray:
        parts = zip(grid, zoom * centre, zoom * radii, strict=True)
        return (
            np.asarray(sum(((axis - middle) / radius) ** 2 for axis, middle, radius in parts)) <= 1
        )

    lung_radii = (rng.uniform(100, 120), rng.uniform(75, 88), rng.uniform(55, 62))
    lungs = ellipsoid((0, 0, -76), lung_radii) | ellipsoid((0, 0, 76), lung_radii)
    heart = ellipsoid((-35, -35, 18), (50, 42, 45))
    voxels = np.where(ellipsoid((0, 0, 0), (1e3, 115, 162)), 30.0, -1000.0)
    ridges = np.abs(ndimage.gaussian_filter(rng.standard_normal((2, *shape)), (0, 2, 2, 2))).max(0)
    voxels[lungs] = (rng.uniform(-870, -780) + 450 * np.exp(-((ridges / 0.012) ** 2)))[lungs]
    voxels[heart] = 55
    voxels[ellipsoid((0, 78, 0), (1e3, 20, 20))] = 550

    mask = np.zeros(shape, bool)
    if lesion:
        place = rng.uniform(-0.42, 0.42, 3) * lung_radii + (0, 10, int(rng.choice((-82, 82))))
        radii = rng.uniform(8, 12, 3) if small else rng.uniform(24, 34, 3)
        mask = ellipsoid(place, tuple(radii)) & lungs & ~heart
        voxels[mask] = rng.uniform(-100 if small else -350, 40)
    voxels = ndimage.gaussian_filter(voxels, 0.5) + rng.normal(0, rng.uniform(8, 22), shape)
    axes = np.diag(SPACING_MM)[:, ::-1] / fineness
    return Scan(voxels.round().astype(np.float32), axes, np.zeros(3)), mask


def write_phantoms(folder: Path, count: int, seed: int, small: bool = False) -> None:
    """CLASS/synthetic-N.nii files, half of them with a lesion."""
    for index in range(count):
        scan, _ = phantom(np.random.default_rng([seed, index]), bool(index % 2), small)
        (folder / CLASSES[index % 2]).mkdir(parents=True, exist_ok=True)
        write_nifti(
            folder / CLASSES[index % 2] / f"synthetic-{index}.nii", scan.voxels.astype("i2"), scan
        )
