"""CSV and Excel sheets, read as text and written so that text stays text."""

from __future__ import annotations

import csv
import io
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes
from python_calamine import CalamineError, CalamineWorkbook

from nas3d.artifacts.files import write_atomically
from nas3d.errors import Nas3dError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # those that Excel saves in
_MAX_BYTES = 1 << 26
_MAX_CELLS = 1 << 24
_FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})(\d{1,7})"[^<>]*(?<!/)>')


def readings(path: Path) -> Iterator[list[list[str]]]:
    """The tables that a file may be: each of a workbook's sheets, or text by each separator."""
    if path.stat().st_size > _MAX_BYTES:
        raise Nas3dError(f"{path} is larger than a sheet may be ({_MAX_BYTES >> 20} MB)")
    try:
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            if zipfile.is_zipfile(path):
                _check_unpacked(path)
            yield from _pages(path)
        else:
            reading = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=9).best()
            if reading is None:
                raise Nas3dError(f"{path} is not text: save it as 'CSV UTF-8' or as a workbook")
            text = str(reading)
            for separator in ",;\t|":
                cells = csv.reader(
                    io.StringIO(text, None), delimiter=separator, skipinitialspace=True
                )
                yield [[_text(cell) for cell in row] for row in cells]
    except (CalamineError, csv.Error, zipfile.BadZipFile, zlib.error) as error:
        raise Nas3dError(f"{path} cannot be read as a sheet: {error}") from error


def _pages(path: Path) -> Iterator[list[list[str]]]:
    """A merged cell, such as a patient's beside their scans, stands in each of its rows."""
    book = CalamineWorkbook.from_path(path)
    merges = path.suffix.lower() != ".ods"  # the reader knows none there
    for name in book.sheet_names:
        page = book.get_sheet_by_name(name, load_merged_cells=merges)
        rows = [[_text(cell) for cell in row] for row in page.to_python(skip_empty_area=False)]
        for (top, column), (bottom, _) in page.merged_cell_ranges if merges else ():
            for number in range(top + 1, min(bottom + 1, len(rows))):
                row, above = rows[number], rows[number - 1]
                if column >= len(row) or row[column] or not above[column]:
                    break
                row[column] = above[column]
        yield rows


def _check_unpacked(path: Path) -> None:
    """The reader holds every cell up to the farthest filled one, and aborts if it cannot."""
    with zipfile.ZipFile(path) as archive:
        parts = [part for part in archive.infolist() if part.filename.endswith(".xml")]
        if sum(part.file_size for part in parts) > _MAX_BYTES:
            raise Nas3dError(f"{path} unpacks to more than a sheet may ({_MAX_BYTES >> 20} MB)")
        for part in parts:
            column, row = b"", 0
            for letters, digits in map(re.Match.groups, _FILLED_CELL.finditer(archive.read(part))):
                column, row = max(column, letters.rjust(3)), max(row, int(digits))
            width = sum(26**n * (x - 64) for n, x in enumerate(column.strip()[::-1]))
            if width * row > _MAX_CELLS:
                raise Nas3dError(
                    f"{path} has cells out to column {column.strip().decode()} and row {row}, "
                    f"and a sheet may span {_MAX_CELLS:,}: clear the stray ones"
                )


def _text(cell: object) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


def write_sheet(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """A CSV file. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    for row in rows:
        risky = {
            k for k, v in row.items() if isinstance(v, str) and v.startswith(tuple("=+-@\t\r"))
        }
        writer.writerow({key: f"'{row[key]}" if key in risky else row[key] for key in row})
    write_atomically(path, text.getvalue().encode(errors="replace"))
