"""Which of a study's frames make up its scan."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nas3d.artifacts.files import naturally
from nas3d.ct.scans.dicom_frames import Frame, read_frames
from nas3d.errors import Nas3dError

JITTER_MM = 0.05
_SHARED_SHARE = 0.25  # of the shorter one: acquisitions that overlap more cover the same body
_PASS_TAGS = ("TemporalPositionIndex", "StackID", "FrameAcquisitionNumber", "AcquisitionNumber")
_PROJECTION = re.compile(r"(?<![A-Z])(MIP|MINIP|MAXIP|MAXIMUM|MINIMUM|PROJECTION|VRT)(?![A-Z])")
PHASES = {
    "non-contrast": r"\b(non|no|without|w/?o|pre)[ _-]?contrast|nativ|unenhanced|\bplain\b",
    "arterial": r"arteri|\bart\b",
    "portal": r"portal|venous|venös|\bpvp?\b",
    "delayed": r"delay|excretory",
}


@dataclass(frozen=True, eq=False)
class Stack:
    frames: list[Frame]
    """Sorted along their normal."""
    kind: str = ""
    """What a cohort knows it by: its contrast phase, its description, or else its number."""

    @property
    def tags(self) -> dict[str, str]:
        return self.frames[0].tags

    @property
    def heights_mm(self) -> np.ndarray:
        return np.array([frame.origin_mm for frame in self.frames]) @ self.frames[0].axes_mm[0]

    def is_named(self, word: str) -> bool:
        word, description = word.casefold(), self.tags["SeriesDescription"].casefold()
        numbered = self.kind.endswith(")") or word.startswith("series ")
        return word == self.kind or (not numbered and word in description)

    def __str__(self) -> str:
        first = self.frames[0]
        return (
            f"series {self.tags['SeriesNumber']} ({len(self.frames)} slices from {first.path.name})"
        )


def choose_stack(
    source: Path, files: Sequence[Path], series: Sequence[str] = ()
) -> tuple[Stack, list[str], list[str]]:
    """The best stack, or the first that `series` names; its rivals' kinds; and notes."""
    stacks, notes = _stacks(source, files)
    longest = max(np.ptp(stack.heights_mm) for stack in stacks)

    def merit(stack: Stack) -> tuple[bool, ...]:
        kind = " ".join(stack.tags[n] for n in ("ImageType", "FrameType", "SeriesDescription"))
        return (
            stack.tags["Modality"] == "CT",
            len(stack.frames) > 1,
            not _PROJECTION.search(kind.upper()),
            bool(np.abs(stack.frames[0].axes_mm[0]).argmax() == 2),
            bool(np.ptp(stack.heights_mm) > longest / 4),
            "DERIVED" not in kind,
        )

    stacks.sort(key=lambda stack: (merit(stack), len(stack.frames)), reverse=True)
    rivals = [stack for stack in stacks if merit(stack) == merit(stacks[0])]
    named = [stack for word in series for stack in stacks if stack.is_named(word)]
    chosen = (named or rivals)[0]
    other_phase = chosen.kind in PHASES and any(word in PHASES for word in series)
    if series and not named and (len(rivals) > 1 or other_phase):
        kinds = ", ".join(f"'{stack.kind}'" for stack in rivals)
        raise Nas3dError(f"{source} has no series like the cohort's '{series[0]}', only {kinds}")
    if others := [stack for stack in stacks if stack is not chosen]:
        notes.insert(0, f"chose {chosen} over {', '.join(map(str, others))}")
    for other in others:
        parallel = abs(other.frames[0].axes_mm[0] @ chosen.frames[0].axes_mm[0]) > 0.8
        same_series = other.tags["SeriesInstanceUID"] == chosen.tags["SeriesInstanceUID"]
        if (
            same_series
            and parallel
            and other in rivals
            and _grid(other.frames[0]) != _grid(chosen.frames[0])
            and not _overlap(other, chosen)
        ):
            raise Nas3dError(f"{source}: {chosen} goes on with another pixel size or tilt")
    return chosen, [stack.kind for stack in rivals], notes


def _grid(frame: Frame) -> tuple[object, ...]:
    return frame.size, *frame.axes_mm[1:].round(2).flat


def _stacks(source: Path, files: Sequence[Path]) -> tuple[list[Stack], list[str]]:
    unused, groups = defaultdict[str, list[Path]](list), defaultdict[object, list[Frame]](list)
    instances = set()
    for path in files:
        if isinstance(found := read_frames(path), str):
            unused[found].append(path)
        elif (
            instance := (
                found[0].tags["SOPInstanceUID"],
                found[0].tags["SeriesInstanceUID"],
                *found[0].origin_mm,
            )
        ) in instances:
            unused["a second copy of a slice"].append(path)
        else:
            instances.add(instance)
            for frame in found:
                projection = bool(_PROJECTION.search(frame.tags["ImageType"]))
                groups[frame.tags["SeriesInstanceUID"], projection, _grid(frame)].append(frame)
    if not groups:
        raise Nas3dError(f"{source} holds no CT slices ({', '.join(unused) or 'no files'})")
    if len({frames[0].tags["PatientID"] for frames in groups.values()}) > 1:
        raise Nas3dError(f"{source} holds scans of several patients: name one study's folder")
    ordered = sorted(groups.values(), key=lambda frames: naturally(frames[0].tags["SeriesNumber"]))
    stacks, seen = [], Counter[str]()
    for stack in (stack for frames in ordered for stack in _joined(frames)):
        description = " ".join(stack.tags["SeriesDescription"].casefold().split())
        words = description.replace("_", " ")
        phase = next((name for name, signs in PHASES.items() if re.search(signs, words)), "")
        kind = phase or description or f"series {stack.tags['SeriesNumber']}"
        seen[kind] += 1
        stacks.append(
            replace(stack, kind=kind if phase or seen[kind] == 1 else f"{kind} ({seen[kind]})")
        )
    notes = [
        f"left out, {reason}: {', '.join(str(path.relative_to(source)) for path in paths)}"
        for reason, paths in unused.items()
    ]
    return stacks, notes


def _sorted(frames: Sequence[Frame]) -> Stack:
    return Stack(sorted(frames, key=lambda frame: frame.origin_mm @ frames[0].axes_mm[0]))


def _overlap(first: Stack, second: Stack) -> bool:
    """Whether they cover the same body, rather than continue each other."""
    a, b = first.heights_mm, second.heights_mm
    shared, shorter = min(a[-1], b[-1]) - max(a[0], b[0]), min(np.ptp(a), np.ptp(b))
    return bool(shared > (_SHARED_SHARE * shorter + JITTER_MM if shorter else -JITTER_MM))


def _joined(frames: Sequence[Frame]) -> list[Stack]:
    """A series' acquisitions, in their order, joined for as long as each continues the others."""
    passes = defaultdict[str, list[Frame]](list)
    for frame in frames:
        passes[" ".join(frame.tags[name] for name in _PASS_TAGS)].append(frame)
    chains: list[list[Stack]] = []
    for key in sorted(passes, key=naturally):
        stack = _sorted(passes[key])
        if chains and not any(_overlap(stack, other) for other in chains[-1]):
            chains[-1].append(stack)
        else:
            chains.append([stack])
    return [_without_repeats(chain) for chain in chains]


def _without_repeats(chain: list[Stack]) -> Stack:
    """Where an acquisition starts before the one below has ended, the one below counts."""
    first, *rest = sorted(chain, key=lambda stack: stack.heights_mm[0])
    frames, top = list(first.frames), first.heights_mm[-1]
    for stack in rest:
        heights = stack.heights_mm
        frames += [f for f, z in zip(stack.frames, heights, strict=True) if z > top + JITTER_MM]
        top = max(top, heights[-1])
    return Stack(frames)
