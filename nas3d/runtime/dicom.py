"""DICOM folders. SimpleITK decodes each slice; its series reader is not used, because it takes
localizers, merges acquisitions, averages over gaps and drops gantry tilt without raising."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import SimpleITK as sitk

from nas3d.errors import Nas3dError
from nas3d.runtime.scan import Scan, check_size

_SCREEN_CAPTURE = "1.2.840.10008.5.1.4.1.1.7"
_JITTER_MM = 0.05
_LARGEST_GAP = 8  # in usual steps: past it, slices would be invented rather than interpolated


@dataclass(frozen=True)
class Slice:
    path: Path
    size: tuple[int, ...]
    axes_mm: np.ndarray
    """One step along the slice's normal, its rows and its columns."""
    origin_mm: np.ndarray
    tags: dict[str, str]

    def read(self) -> np.ndarray:
        """(frames, rows, columns), with this file's own slope and intercept applied."""
        try:
            image = sitk.ReadImage(str(self.path), sitk.sitkFloat32, "GDCMImageIO")
        except RuntimeError as error:
            raise Nas3dError(
                f"{self.path} cannot be decoded: it is damaged, or SimpleITK has no decoder for "
                f"its transfer syntax {_syntax(self.path)}. gdcmconv --raw, from GDCM, converts it"
            ) from error
        return sitk.GetArrayFromImage(image)


def _syntax(path: Path) -> str:
    with path.open("rb") as file:
        _, _, rest = file.read(4096).partition(b"\x02\x00\x10\x00UI")
    return rest[2 : 2 + int.from_bytes(rest[:2], "little")].strip(b"\0 ").decode("ascii", "replace")


def looks_like_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() in (".dcm", ".ima") or file.read(132)[128:] == b"DICM"


def _header(path: Path) -> Slice | str:
    """The slice in a file, or why it is not one."""
    if not looks_like_dicom(path):
        return "not DICOM"
    reader = sitk.ImageFileReader()
    reader.SetImageIO("GDCMImageIO")
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
    except RuntimeError:
        return "no readable image"
    names = {
        "kind": "0008|0008", "class": "0008|0016", "instance": "0008|0018", "modality": "0008|0060",
        "maker": "0008|0070", "model": "0008|1090", "series": "0020|000e", "number": "0020|0011",
        "acquisition": "0020|0012", "position": "0020|0032", "patient": "0010|0020",
    }  # fmt: skip
    tags = {
        name: reader.GetMetaData(tag).encode(errors="replace").decode().strip("\0 ")
        for name, tag in names.items()
        if reader.HasMetaDataKey(tag)
    }
    size = reader.GetSize()[::-1]
    if "LOCALIZER" in tags.get("kind", ""):
        return "localizer"
    if tags.get("class", "").startswith(_SCREEN_CAPTURE) or reader.GetNumberOfComponents() > 1:
        return "screen capture"
    if "position" not in tags and size[0] == 1:
        return "no position"
    axes = (np.reshape(reader.GetDirection(), (3, 3)) * reader.GetSpacing()).T[::-1]
    return Slice(path, size, axes, np.array(reader.GetOrigin()), defaultdict(str, tags))


def choose_series(source: Path, files: Sequence[Path]) -> tuple[list[Slice], list[str]]:
    """The longest axial stack, sorted along its normal, and notes on every other file."""
    unused: dict[str, list[Path]] = defaultdict(list)
    groups: dict[tuple[object, ...], list[Slice]] = defaultdict(list)
    instances = set()
    for path in files:
        found = _header(path)
        if isinstance(found, str):
            unused[found].append(path)
        elif (instance := (found.tags["instance"], *found.origin_mm)) in instances:
            unused["a second copy of a slice"].append(path)
        else:
            instances.add(instance)
            plane = tuple(found.axes_mm[1:].round(2).flat)
            groups[found.tags["series"], found.size, plane].append(found)
    stacks = [stack for group in groups.values() for stack in _acquisitions(group)]
    if not stacks:
        raise Nas3dError(f"{source} holds no CT slices ({', '.join(unused) or 'no files'})")
    if len({stack[0].tags["patient"] for stack in stacks}) > 1:
        raise Nas3dError(f"{source} holds scans of several patients: name one study's folder")

    def merit(stack: list[Slice]) -> tuple[bool, bool, int]:
        axial = np.abs(stack[0].axes_mm[0]).argmax() == 2
        return stack[0].tags["modality"] == "CT", bool(axial), len(stack) * stack[0].size[0]

    chosen, *others = sorted(stacks, key=merit, reverse=True)
    notes = (
        [f"chose {_describe(chosen)} over {', '.join(map(_describe, others))}"] if others else []
    )
    for reason, paths in unused.items():
        notes.append(f"left out, {reason}: {', '.join(str(p.relative_to(source)) for p in paths)}")
    return chosen, notes


def _describe(stack: list[Slice]) -> str:
    return f"series {stack[0].tags['number']} ({len(stack)} files from {stack[0].path.name})"


def _acquisitions(group: list[Slice]) -> list[list[Slice]]:
    """One stack, unless its positions repeat: then the series holds several passes."""
    group = sorted(group, key=lambda item: item.origin_mm @ group[0].axes_mm[0])
    if (np.diff(heights_mm(group)) > _JITTER_MM).all():
        return [group]
    passes = defaultdict(list)
    for item in group:
        passes[item.tags["acquisition"]].append(item)
    return list(passes.values())


def heights_mm(stack: Sequence[Slice]) -> np.ndarray:
    """Each slice's place along the normal."""
    normal = stack[0].axes_mm[0] / np.linalg.norm(stack[0].axes_mm[0])
    return np.array([item.origin_mm @ normal for item in stack])


def read_dicom(source: Path, files: Sequence[Path]) -> Scan:
    """The chosen series on an even, square grid. Uneven or tilted slices are resampled onto one."""
    stack, notes = choose_series(source, files)
    first = stack[0]
    check_size((len(stack), *first.size), source)
    if len(stack) == 1:
        voxels, axes, origin = first.read(), first.axes_mm, first.origin_mm
        if len(voxels) == 1:
            raise Nas3dError(f"{first.path} is one slice: name the folder of its whole series")
    else:
        voxels, axes, origin = _assemble(source, stack, notes)
    scanner = f"{first.tags['maker']} {first.tags['model']}".strip()
    return Scan(voxels, axes, origin, first.tags["modality"] == "CT", scanner, notes)


def _assemble(
    source: Path, stack: list[Slice], notes: list[str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    heights = heights_mm(stack)
    steps = np.diff(heights)
    if steps.min() <= _JITTER_MM or stack[0].size[0] > 1:
        raise Nas3dError(
            f"{source} has several images at one position: keep one pass in the folder"
        )
    usual = float(np.percentile(steps, 50, method="lower"))
    if steps.max() > _LARGEST_GAP * usual:
        raise Nas3dError(
            f"{source} lacks slices: a gap of {steps.max():.4g} mm in steps of {usual:.4g}"
        )
    even = np.ptp(steps) <= max(_JITTER_MM, 0.02 * usual)
    levels = (
        heights if even else np.linspace(heights[0], heights[-1], round(steps.sum() / usual) + 1)
    )
    if not even:
        notes.append(
            f"slices are {steps.min():.3g} to {steps.max():.3g} mm apart: "
            f"resampled to {levels[1] - levels[0]:.3g} mm"
        )

    axes = stack[0].axes_mm.copy()
    axes[0] *= steps.sum() / (len(levels) - 1) / np.linalg.norm(axes[0])
    shifts = np.array([item.origin_mm - stack[0].origin_mm for item in stack]) @ np.linalg.pinv(
        axes[1:]
    )
    if tilted := np.abs(shifts).max() > 0.25:
        lean = np.degrees(np.arctan2(np.linalg.norm(shifts[-1] @ axes[1:]), steps.sum()))
        notes.append(f"gantry tilt of {lean:.1f} degrees: resampled to a square grid")
    corner = shifts.min(0) * tilted
    rows, columns = stack[0].size[1:] + np.ceil(np.ptp(shifts, axis=0) * tilted).astype(int)
    check_size((len(levels), rows, columns), source)

    voxels = np.zeros((len(levels), rows, columns), np.float32)
    for index, item in enumerate(stack):
        plane = item.read()[0]
        if tilted:
            move = np.column_stack([np.eye(2), (shifts[index] - corner)[::-1]])
            plane = cv2.warpAffine(plane, move, (columns, rows), borderValue=(float(plane.min()),))
        shares = np.interp(levels, heights, np.arange(len(stack)) == index)
        for level in np.flatnonzero(shares):
            voxels[level] += np.float32(shares[level]) * plane
    return voxels, axes, stack[0].origin_mm + corner @ axes[1:]
