"""Finds each row's scan where a sheet has no paths."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from nas3d.ct.cohort.label_sheet import LabelRow
from nas3d.ct.cohort.labels import name_key
from nas3d.ct.scans.discovery import Found
from nas3d.errors import Nas3dError

_EXAMPLES = 3


def match_key(name: str) -> str:
    """The same for 49 and 049, as a spreadsheet drops the zeros."""
    return re.sub(r"^0+(?=\d)", "", name_key(name))


def match_rows(
    sheet: Path, root: Path, rows: Sequence[LabelRow], scans: Sequence[Found]
) -> list[Path]:
    """Each row's one scan, by the one kind of name that fits the most rows."""
    index: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for scan in scans:
        for kind, name in _names(scan, root).items():
            if name:
                index[kind][match_key(name)].append(scan.source)
    ways = [
        (column, [index[kind].get(match_key(row.cells.get(column, "")), []) for row in rows])
        for kind in index or [""]
        for column in ("accession", "patient")
    ]
    column, matches = max(ways, key=lambda way: (_fit(way[1]), way[0] == "patient"))
    rivals = [other for _, other in ways if _fit(other) == _fit(matches)]
    matches = [list(dict.fromkeys(itertools.chain(*own))) for own in zip(*rivals, strict=True)]
    if faults := [(row, own) for row, own in zip(rows, matches, strict=True) if len(own) != 1]:
        examples = [
            f"row {row.number} ('{row.cells.get(column, '')}') matches "
            + (" and ".join(str(x.relative_to(root)) for x in own[:2]) or "none")
            for row, own in faults[:_EXAMPLES]
        ]
        named = ", ".join(str(scan.source.relative_to(root)) for scan in scans[:_EXAMPLES])
        raise Nas3dError(
            f"{len(faults)} of {len(rows)} rows of {sheet} do not match exactly one scan by its "
            f"name, PatientID or accession number: {'; '.join(examples)}. {root} holds "
            f"{len(scans)} scans{f', such as {named}' if scans else ''}. Remove those rows, or "
            "give the sheet a column of paths"
        )
    return [own[0] for own in matches]


def _fit(matches: list[list[Path]]) -> tuple[int, int]:
    return sum(map(bool, matches)), sum(len(own) == 1 for own in matches)


def _names(scan: Found, root: Path) -> dict[str, str]:
    parts = list(scan.source.relative_to(root).parts) or [root.name]
    if scan.source.is_file():
        parts[-1] = re.sub(r"(\.nii)?\.\w+$", "", parts[-1], flags=re.IGNORECASE)
    names = {"PatientID": scan.patient_id, "accession": scan.accession, "own name": parts[-1]}
    names["file name"] = scan.source.name
    names |= {f"folder {depth}": part for depth, part in enumerate(parts)}
    numbers = re.findall(r"\d+", parts[-1])
    return names | {"number": numbers[0] if len(numbers) == 1 else ""}
