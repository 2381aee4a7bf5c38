"""NIfTI, on the geometry that the file states, square or not."""

from __future__ import annotations

import logging
import warnings
from pathlib import Path

import nibabel
import numpy as np

from nas3d.ct.scans.scan import Scan, check_size
from nas3d.errors import Nas3dError

_RAS_TO_LPS = np.array([-1, -1, 1])
_MILLIMETRES = {"meter": 1e3, "micron": 1e-3}

logging.getLogger("nibabel.global").setLevel(logging.CRITICAL)  # it tells of headers that it mends


def read_nifti(path: Path) -> Scan:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image = nibabel.load(path, mmap=False)
            if not isinstance(image, nibabel.Nifti1Pair):
                raise ValueError("it holds no volume")
            shape, header = image.shape, image.header
            if (
                len(shape) < 3
                or max(shape[3:], default=1) > 1
                or image.get_data_dtype().kind not in "iuf"
            ):
                raise Nas3dError(f"{path} is not one 3D volume of numbers: its size is {shape}")
            check_size(shape, path)
            voxels = image.get_fdata(dtype=np.float32).reshape(shape[:3], order="F").T
    except Nas3dError:
        raise
    except Exception as error:  # nibabel, gzip and zlib each have their own
        cause = " ".join(str(error).split())
        raise Nas3dError(
            f"{path} cannot be read, as it is damaged or cut short: {cause}"
        ) from error
    affine = image.affine[:3].T * _RAS_TO_LPS
    if not (header["sform_code"] or header["qform_code"]):  # no orientation: the axes as they are
        affine = np.eye(4, 3) * header.get_zooms()[:3]
    affine *= _MILLIMETRES.get(header.get_xyzt_units()[0], 1)
    if not np.isfinite(affine).all() or not np.linalg.det(affine[:3]):
        raise Nas3dError(f"{path} is damaged: its geometry gives the voxels no volume")
    return Scan(np.ascontiguousarray(voxels), affine[2::-1], affine[3])


def write_nifti(path: Path, values: np.ndarray, scan: Scan, steps: int | None = None) -> None:
    """`values` on the grid of `scan`. Only geometry is copied, so it names no patient.

    Values from 0 to 1 can be stored in so many `steps`, which is smaller and far quicker.
    """
    if steps:
        values = np.multiply(values, steps, out=np.empty(values.shape, "i2"), casting="unsafe")
    axes = np.eye(3) if scan.axes_mm is None else scan.axes_mm[::-1]
    origin = np.zeros(3) if scan.origin_mm is None else scan.origin_mm
    affine = np.eye(4)
    affine[:3] = (np.vstack([axes, origin]) * _RAS_TO_LPS).T
    image = nibabel.Nifti1Image(values.T, affine)
    image.set_qform(affine, "scanner")
    image.set_sform(affine, "scanner")
    image.header.set_xyzt_units("mm")
    image.header.set_slope_inter(1 / steps if steps else None, 0 if steps else None)
    image.to_filename(path)
