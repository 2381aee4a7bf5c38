"""CSV and Excel sheets, read as text and written so that text stays text."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook

from nas3d.artifacts.files import write_atomically
from nas3d.errors import Nas3dError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_MAX_BYTES = 1 << 26


def readings(path: Path) -> Iterator[list[list[str]]]:
    """The tables that a file may be: each of a workbook's sheets, or text by each separator."""
    if path.stat().st_size > _MAX_BYTES:
        raise Nas3dError(f"{path} is larger than a sheet may be ({_MAX_BYTES >> 20} MB)")
    try:
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            book = CalamineWorkbook.from_path(path)
            for name in book.sheet_names:
                rows = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
                yield [[_text(cell) for cell in row] for row in rows]
        else:
            text = path.read_text("utf-8-sig")
            for separator in ",;\t|":
                cells = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
                yield [[_text(cell) for cell in row] for row in cells]
    except UnicodeDecodeError as error:
        raise Nas3dError(f"{path} is not UTF-8: save it as 'CSV UTF-8' or as a workbook") from error
    except (CalamineError, csv.Error) as error:
        raise Nas3dError(f"{path} cannot be read as a sheet: {error}") from error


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
