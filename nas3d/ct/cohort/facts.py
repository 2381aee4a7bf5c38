"""A sheet's other columns, such as age, sex and site. What could identify a patient is dropped."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from nas3d.ct.cohort.labels import commonest_spellings, missing_labels, name_key

Facts = Mapping[str, str]
_IDENTIFYING = re.compile(
    r"name|(?<![a-z])(id|uid|no|nr|number|dob|mrn|nhs|ssn)(?![a-z])|birth|date|accession|phone|mail"
    r"|address|street|zip|post|comment|note|report|initials|doctor|physician|radiologist|reader"
)
_AGE = re.compile(r"(?<![a-z])age(?![a-z])")
_AGE_GROUPS = {"under 18": 18, "18 to 39": 40, "40 to 64": 65, "65 and over": np.inf}
_NUMBER = re.compile(r"(-?\d{1,3}(?:[.,]\d+)?) ?(?:y|yrs?|years?)?", re.IGNORECASE)
_MOST_GROUPS, _LEAST_PATIENTS, _MOST_COLUMNS = 8, 5, 24
_SEXES = {"m": "male", "f": "female"}


def usable_facts(patients: Sequence[str], rows: Sequence[Facts]) -> list[dict[str, str]]:
    """Of each row, the columns that are mostly small numbers, or a few values that many share."""
    kept: dict[str, list[str]] = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()
        cells = [row.get(name, "") for row in rows]
        missing = missing_labels(set(cells))
        cells = ["" if cell in missing else cell for cell in cells]
        if not _IDENTIFYING.search(words) and len(kept) < _MOST_COLUMNS:
            values = _measured(cells) or _grouped(patients, cells)
            if sum(map(bool, values)) > len(rows) / 2 and len(set(values) - {""}) > 1:
                kept[name] = values
    return [{name: values[n] for name, values in kept.items()} for n in range(len(rows))]


def _measured(cells: list[str]) -> list[str]:
    found = [_NUMBER.fullmatch(cell) for cell in cells]
    numbers = [match[1].replace(",", ".") if match else "" for match in found]
    mostly = sum(map(bool, numbers)) >= 0.9 * sum(map(bool, cells))
    if not mostly or len(set(numbers) - {""}) <= _MOST_GROUPS:
        return []
    return [number and f"{float(number):.6f}" for number in numbers]


def _grouped(patients: Sequence[str], cells: list[str]) -> list[str]:
    keys = [_SEXES.get(name_key(cell), name_key(cell)) for cell in cells]
    counts = Counter(key for key, _ in set(zip(keys, patients, strict=True)) if key)
    common = {key for key, count in counts.most_common(_MOST_GROUPS) if count >= _LEAST_PATIENTS}
    if sum(counts[key] for key in common) < 0.8 * counts.total():
        return []
    spelt = commonest_spellings(cells, keys)
    return [cell if key in common else "" for cell, key in zip(spelt, keys, strict=True)]


def _is_measured(values: Sequence[str]) -> bool:
    """Measurements are stored with six decimals, so any part of a column tells its kind."""
    return any(values) and all(re.fullmatch(r"(-?\d+\.\d{6})?", value) for value in values)


def as_numbers(values: Sequence[str]) -> np.ndarray:
    """One column of `usable_facts`, as (scans, features) for a model."""
    if not _is_measured(values):
        return (np.array(values)[:, None] == sorted(set(values))).astype(float)
    numbers = np.array([value or "nan" for value in values], float)
    return np.c_[np.nan_to_num(numbers, nan=np.nanmedian(numbers)), np.isnan(numbers)]


def as_groups(name: str, values: Sequence[str]) -> dict[str, np.ndarray]:
    """One column of `usable_facts`: which scans each of its subgroups has."""
    if not _is_measured(values):
        return {group: np.array(values) == group for group in sorted(set(values) - {""})}
    numbers = np.array([value or "nan" for value in values], float)
    low, high = (float(f"{x:.2g}") for x in np.nanpercentile(numbers, (33, 67)))
    ends = {f"under {low:g}": low, f"{low:g} to under {high:g}": high, f"{high:g} and over": np.inf}
    ends = _AGE_GROUPS if _AGE.search(name.casefold()) else ends
    places = np.searchsorted(list(ends.values()), numbers, "right")
    return {group: places == n for n, group in enumerate(ends) if (places == n).any()}
