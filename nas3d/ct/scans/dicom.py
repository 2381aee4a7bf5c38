"""The one path from DICOM files, of any form, to a volume on an even and square grid."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from nas3d.ct.scans.dicom_frames import Frame, read_planes
from nas3d.ct.scans.dicom_series import JITTER_MM, Stack, choose_stack
from nas3d.ct.scans.scan import Header, Scan, check_size
from nas3d.errors import Nas3dError

_LARGEST_GAP = 8  # in usual steps: past it, slices would be invented rather than interpolated


def read_dicom(source: Path, files: Sequence[Path], series: Sequence[str] = ()) -> Scan:
    """The best series, or the first that `series` names. Uneven or tilted slices are resampled."""
    stack, kinds, notes = choose_stack(source, files, series)
    if len(stack.frames) == 1:
        raise Nas3dError(
            f"{stack.frames[0].path} is one slice: name the folder of its whole series"
        )
    voxels, axes, origin = _assemble(source, stack, notes)
    tags = stack.tags
    header = Header(
        modality=tags["Modality"],
        series=stack.kind,
        rival_series=tuple(kinds),
        patient_id=tags["PatientID"] and f"{tags['PatientID']} {tags['IssuerOfPatientID']}".strip(),
        name_and_birth=tags["PatientName"]
        and tags["PatientBirthDate"]
        and f"{tags['PatientName']} {tags['PatientBirthDate']}",
        study=tags["StudyInstanceUID"],
        settings={
            "scanner": f"{tags['Manufacturer']} {tags['ManufacturerModelName']}".strip(),
            "kernel": tags["ConvolutionKernel"],
            "kvp": tags["KVP"],
            "contrast": tags["ContrastBolusAgent"],
            "institution": tags["InstitutionName"],
            "series": stack.kind,
        },
    )
    return Scan(voxels, axes, origin, header, notes)


def _planes(frames: Sequence[Frame]) -> Iterator[tuple[Frame, np.ndarray]]:
    by_file = defaultdict(list)
    for frame in frames:
        by_file[frame.path].append(frame)
    for own in by_file.values():
        yield from read_planes(own)


def _assemble(
    source: Path, chosen: Stack, notes: list[str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    stack, heights = chosen.frames, chosen.heights_mm
    steps = np.diff(heights)
    if steps.min() <= JITTER_MM:
        raise Nas3dError(
            f"{source} has several images at one position: keep one pass in the folder"
        )
    usual = float(np.percentile(steps, 50, method="lower"))
    if steps.max() > _LARGEST_GAP * usual:
        raise Nas3dError(
            f"{source} lacks slices: a gap of {steps.max():.4g} mm in steps of {usual:.4g}"
        )
    even = np.ptp(steps) <= max(JITTER_MM, 0.02 * usual)
    levels = (
        heights if even else np.linspace(heights[0], heights[-1], round(steps.sum() / usual) + 1)
    )
    if not even:
        notes.append(
            f"slices are {steps.min():.3g} to {steps.max():.3g} mm apart: "
            f"resampled to {levels[1] - levels[0]:.3g} mm"
        )

    axes = stack[0].axes_mm.copy()
    axes[0] *= steps.sum() / (len(levels) - 1)
    shifts = np.array([item.origin_mm - stack[0].origin_mm for item in stack]) @ np.linalg.pinv(
        axes[1:]
    )
    if tilted := np.abs(shifts).max() > 0.25:
        lean = np.degrees(np.arctan2(np.linalg.norm(shifts[-1] @ axes[1:]), steps.sum()))
        notes.append(f"gantry tilt of {lean:.1f} degrees: resampled to a square grid")
    corner = shifts.min(0) * tilted
    rows, columns = stack[0].size + np.ceil(np.ptp(shifts, axis=0) * tilted).astype(int)
    check_size((len(levels), rows, columns), source)

    voxels = np.zeros((len(levels), rows, columns), np.float32)
    places = {frame: index for index, frame in enumerate(stack)}
    for frame, plane in _planes(stack):
        index = places[frame]
        if tilted:
            move = np.column_stack([np.eye(2), (shifts[index] - corner)[::-1]])
            plane = cv2.warpAffine(plane, move, (columns, rows), borderValue=(float(plane.min()),))
        shares = np.interp(levels, heights, np.arange(len(stack)) == index)
        for level in np.flatnonzero(shares):
            voxels[level] += np.float32(shares[level]) * plane
    return voxels, axes, stack[0].origin_mm + corner @ axes[1:]
