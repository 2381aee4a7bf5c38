"""The labelled scans that a sheet names."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from nas3d.ct.cohort.facts import usable_facts
from nas3d.ct.cohort.label_sheet import Columns, LabelRow, column_key, read_labels
from nas3d.ct.cohort.labels import (
    ANY_FINDING,
    NO_FINDING,
    class_key,
    finding_classes,
    missing_labels,
    ticks,
)
from nas3d.ct.cohort.listing import SPLITS, Entry, Listing, children, is_payload
from nas3d.ct.cohort.matching import match_rows
from nas3d.ct.scans.discovery import discover
from nas3d.errors import Nas3dError

Findings = dict[str, bool | None]
log = logging.getLogger("nas3d")


def from_sheet(sheet: Path, root: Path, columns: Columns) -> Listing:
    """Paths start at `root` or at the sheet. Without them, the rows find their scans in `root`."""
    listing, rows = Listing(), read_labels(sheet, columns)
    if not rows:
        return listing
    labels = _findings(sheet, rows, columns) or _classes(rows, columns)
    if "path" in rows[0].cells:
        sources = [_place(row.cells["path"], root, sheet) for row in rows]
    else:
        pairs = zip(rows, labels, strict=True)
        wanted = [row for row, (label, _) in pairs if label and row.cells["patient"]]
        found = match_rows(sheet, root, wanted, discover(root))
        matched = {row.number: source for row, source in zip(wanted, found, strict=True)}
        sources = [matched.get(row.number) for row in rows]
    facts = usable_facts([row.cells["patient"] for row in rows], [row.others for row in rows])
    for row, source, (label, findings), own in zip(rows, sources, labels, facts, strict=True):
        where, patient = f"{sheet.name} row {row.number}", row.cells["patient"]
        split = row.cells.get("split", "")
        if split and split.casefold() not in SPLITS:
            raise Nas3dError(f"{sheet} row {row.number}: split '{split}' is not train, val or test")
        if not label:
            listing.leave_out(source or where, f"no label in {where}")
        elif not source or not patient:
            listing.leave_out(where, f"no {'path' if patient else 'patient'}")
        else:
            split = SPLITS.get(split.casefold(), "")
            listing.entries.append(Entry(str(source), patient, label, split, findings, own))
    named = {sheet.resolve(), *(source.resolve() for source in sources if source)}
    for stray in _unnamed(root, named, {parent for item in named for parent in item.parents}):
        listing.leave_out(stray, f"no row of {sheet.name} names it")
    return listing


def _place(cell: str, root: Path, sheet: Path) -> Path | None:
    path = cell.replace("\\", "/")
    places = [(folder / path).resolve() for folder in (root, sheet.resolve().parent)]
    return next((place for place in places if place.exists()), places[0]) if cell else None


def _mapped(rows: Sequence[LabelRow], column: str, columns: Columns) -> tuple[str, list[str]]:
    """A label column's name and cells, as `label_map` spells them."""
    names = {column_key(old): new for old, new in columns.label_map.items()}
    spellings = {class_key(old): new for old, new in columns.label_map.items()}
    cells = [spellings.get(class_key(row.labels[column]), row.labels[column]) for row in rows]
    return names.get(column_key(column), column), cells


def _classes(rows: Sequence[LabelRow], columns: Columns) -> list[tuple[str, Findings]]:
    """Each row's label, or a blank. A named column of ticks and blanks is about one finding."""
    name, cells = _mapped(rows, next(iter(rows[0].labels)), columns)
    missing = missing_labels(set(cells))
    marks = ticks(cells) if columns.label_column and "" in cells else None
    if marks and marks[cells.index("")] is False:
        log.info("blanks in '%s' are taken for no, as no cell says no", name)
        return [("" if mark is None else finding_classes(name)[mark], {}) for mark in marks]
    return [("" if cell in missing else cell, {}) for cell in cells]


def _findings(
    sheet: Path, rows: Sequence[LabelRow], columns: Columns
) -> list[tuple[str, Findings]]:
    """Each row's label and findings, if there are several label columns."""
    if len(rows[0].labels) < 2:
        return []
    marks = {}
    for column in rows[0].labels:
        name, cells = _mapped(rows, column, columns)
        if (own := ticks(cells)) is None:
            odd = next(cell for cell in cells if ticks([cell]) is None)
            raise Nas3dError(
                f"{sheet}: the finding '{column}' has '{odd}', which is not yes, no or blank. "
                "label_map can say which it is"
            )
        marks[name] = own
    labelled = []
    for values in zip(*marks.values(), strict=True):
        label = ANY_FINDING if True in values else NO_FINDING if False in values else ""
        labelled.append((label, dict(zip(marks, values, strict=True))))
    return labelled


def _unnamed(folder: Path, named: set[Path], above: set[Path]) -> Iterator[Path]:
    for path in children(folder):
        if path.resolve() in above:
            yield from _unnamed(path, named, above)
        elif path.resolve() not in named and not is_payload(path):
            yield path
