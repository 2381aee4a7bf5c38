"""Who is one patient, by the sheet, the scans' headers and their voxels together."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from scipy.cluster.hierarchy import DisjointSet

from nas3d.ct.scans.scan import Header

_ANONYMOUS = re.compile(
    r"(anon[a-z]*|unknown|none|removed|de-?identified|patient|n/?a|x+|0+|\W*)", re.I
)
# No one person stands behind more of a cohort's names than both of these.
_MOST_NAMES, _MOST_SHARE = 4, 1 / 3


def identifying(names: Sequence[str], values: Sequence[str]) -> list[str]:
    """`values`, with blanks for the placeholders that anonymisers give to everybody."""
    holders = defaultdict(set)
    for name, value in zip(names, values, strict=True):
        holders[value].add(name)
    count = len(set(names))
    most = min(max(_MOST_NAMES, _MOST_SHARE * count), max(count - 1, 2))
    return ["" if _ANONYMOUS.fullmatch(x) or len(holders[x]) > most else x for x in values]


def merged_patients(
    names: Sequence[str], headers: Sequence[Header], content_hashes: Sequence[str]
) -> list[str]:
    """For each scan, the first of the `names` that its patient goes by."""
    ids = identifying(names, [header.patient_id for header in headers])
    births = identifying(names, [header.name_and_birth for header in headers])
    studies = identifying(names, [header.study for header in headers])
    people = DisjointSet(names)
    for clues in (ids, births, studies, content_hashes):
        holder: dict[str, str] = {}
        for name, clue in zip(names, clues, strict=True):
            if clue:
                people.merge(name, holder.setdefault(clue, name))
    first: dict[str, str] = {}
    return [first.setdefault(people[name], name) for name in names]
