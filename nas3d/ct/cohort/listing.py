"""The labelled scans of a data set, and what was left out."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypedDict


class LeftOut(TypedDict):
    what: str
    reason: str


@dataclass(frozen=True)
class Entry:
    source: str
    patient: str
    label: str
    split: str = ""


@dataclass
class Listing:
    entries: list[Entry] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)

    def leave_out(self, what: object, reason: object) -> None:
        self.left_out.append({"what": str(what), "reason": str(reason)})
