"""What a model saw, in a form that says nothing else about it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypedDict

from nas3d.artifacts.files import checksum

_IDENTIFYING = ("hashes", "source", "content")


class SeenCases(TypedDict, total=False):
    salt: str
    hashes: list[str]
    """Of each case that trains or validates."""
    sketches: list[str]
    """Perceptual hashes of the same cases, which survive resizing. They have no salt."""
    studies: list[str]


class Seen(SeenCases, total=False):
    content: str
    """Of every file that the run reads, labels included."""
    source: str
    """Of the cases' names and labels."""
    ancestors: dict[str, str]
    inherited: list[SeenCases]
    """What the runs that it started or learnt from saw."""


def salted(digest: str, salt: str) -> str:
    return hashlib.sha256(f"{salt}{digest}".encode()).hexdigest()[:16]


def checksums(files: Iterable[Path]) -> list[str]:
    with ThreadPoolExecutor(8) as readers:
        return list(readers.map(checksum, files))


def cases_of(seen: Seen) -> SeenCases:
    cases = SeenCases(salt=seen["salt"], hashes=seen["hashes"])
    for name in ("sketches", "studies"):
        if name in seen:
            cases[name] = seen[name]
    return cases


def lineage(seen: Seen) -> list[SeenCases]:
    """What a model saw, and then what each of its ancestors did."""
    return [cases_of(seen), *seen.get("inherited", ())]


def seen_test(seen: Seen) -> Callable[[str], bool]:
    """Whether a model, or one that it descends from, saw the case or study with a given digest."""
    parts = [(part["salt"], {*part["hashes"], *part.get("studies", ())}) for part in lineage(seen)]
    return lambda digest: any(salted(digest, salt) in hashes for salt, hashes in parts)


def same_data(stored: Seen, found: Seen) -> bool:
    """By all that both record. Runs of format 1 did not record `content`."""
    return all(stored.get(key, found.get(key)) == found.get(key) for key in _IDENTIFYING)
