"""A sheet of labels, as its author laid it out."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from nas3d.ct.sheets import readings
from nas3d.errors import Nas3dError

USUAL_NAMES = {
    "patient": (
        "patient", "patientid", "subject", "subjectid", "pid", "patientnumber", "patientno", "mrn",
    ),
    "path": ("path", "scan", "scanpath", "file", "filename", "filepath", "folder"),
    "label": ("label", "class", "diagnosis"),
    "split": ("split", "set", "subset"),
    "accession": ("accession", "accessionnumber", "accessionno", "accno"),
}  # fmt: skip
_HEADER_ROWS = 20
_LISTED_COLUMNS = 40


@dataclass(frozen=True, kw_only=True)
class Columns:
    """Which columns mean what, where their names are not the usual ones."""

    patient_column: str | None = None
    path_column: str | None = None
    label_column: tuple[str, ...] = ()
    """Several are findings, each of which a scan has or has not."""
    label_map: dict[str, str] = field(default_factory=dict)
    """From the sheet's spelling of a label, or of a finding's column, to the one to use."""

    @classmethod
    def of(
        cls,
        patient: str | None,
        path: str | None,
        labels: str | Sequence[str] | None,
        spellings: Mapping[str, str] | None,
    ) -> Columns:
        named = (labels,) if isinstance(labels, str) else tuple(labels or ())
        mapped = {str(old): str(new) for old, new in (spellings or {}).items()}
        return cls(patient_column=patient, path_column=path, label_column=named, label_map=mapped)


class Table(NamedTuple):
    header: list[str]
    rows: list[tuple[int, list[str]]]
    """With their numbers in the sheet."""

    def place(self, names: Sequence[str], sheet: Path) -> int | None:
        """Of the column that has the first of these `names` that any has."""
        keys = list(map(column_key, self.header))
        for name in (name for name in names if column_key(name) in keys):
            exact = [i for i, cell in enumerate(self.header) if cell == name]
            places = [i for i, key in enumerate(keys) if key == column_key(name)]
            if len(places) > 1 and (len(exact) != 1 or name == column_key(name)):
                raise Nas3dError(f"{sheet} has two columns named {name}")
            return (exact or places)[0]
        return None


def column_key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold()) or name


def read_table(sheet: Path, needs: Mapping[str, Collection[str]]) -> Table:
    """The rows below the first header that has, for each of `needs`, a column of one of its names.

    The header may have a title above it. A need's key says what to do if it is not met.
    """
    nearest: tuple[tuple[int, int], list[str], list[str]] = (0, 0), [], list(needs)
    for table in readings(sheet):
        for top, row in enumerate(table[:_HEADER_ROWS]):
            header = [" ".join(cell.split()) for cell in row]
            keys = set(map(column_key, header))
            lacking = [k for k, names in needs.items() if keys.isdisjoint(map(column_key, names))]
            if not lacking:
                return Table(header, _below(sheet, table, top))
            if (rank := (len(needs) - len(lacking), sum(map(bool, header)))) > nearest[0]:
                nearest = rank, header, lacking
    _, header, lacking = nearest
    own = ", ".join(f"'{cell[:40]}'" for cell in header[:_LISTED_COLUMNS] if cell)
    raise Nas3dError(
        f"{sheet} has no column {', nor '.join(lacking)}. Its columns: {own or 'none'}"
    )


def _below(sheet: Path, table: list[list[str]], top: int) -> list[tuple[int, list[str]]]:
    header, rows = table[top], []
    for number, row in enumerate(table[top + 1 :], start=top + 2):
        if any(row[len(header) :]):
            raise Nas3dError(f"{sheet} row {number} has more cells than the header")
        if any(row) and row != header:
            rows.append((number, (row + [""] * len(header))[: len(header)]))
    return rows


class LabelRow(NamedTuple):
    number: int
    cells: dict[str, str]
    """By the keys of `USUAL_NAMES`, as far as the sheet has them. Not the label."""
    labels: dict[str, str]
    """By the names of the label columns."""
    others: dict[str, str]


def read_labels(sheet: Path, columns: Columns) -> list[LabelRow]:
    names: dict[str, Sequence[str]] = {k: v for k, v in USUAL_NAMES.items() if k != "label"}
    needs: dict[str, Sequence[str]] = {}
    for role, given in (("patient", columns.patient_column), ("path", columns.path_column)):
        if given:
            names[role] = needs[f"'{given}'"] = [given]
    if not columns.patient_column:
        needs["of patients (name it with patient_column)"] = [
            *names["patient"],
            *names["accession"],
        ]
    if not columns.label_column:
        needs["of labels (name it with label_column)"] = USUAL_NAMES["label"]
    needs |= {f"'{name}'": [name] for name in columns.label_column}
    table = read_table(sheet, needs)
    wanted = [[name] for name in columns.label_column] or [list(USUAL_NAMES["label"])]
    labels = [place for own in wanted if (place := table.place(own, sheet)) is not None]
    places = {role: table.place(own, sheet) for role, own in names.items()}
    roles = {role: i for role, i in places.items() if i is not None and i not in labels}
    if "patient" not in roles and "accession" not in roles:
        raise Nas3dError(f"{sheet} cannot have one column for both patients and labels")
    roles.setdefault("patient", roles.get("accession", 0))
    rest = [
        i for i, name in enumerate(table.header) if name and i not in (*labels, *roles.values())
    ]
    return [
        LabelRow(
            number,
            {role: row[place] for role, place in roles.items()},
            *({table.header[i]: row[i] for i in group} for group in (labels, rest)),
        )
        for number, row in table.rows
    ]
