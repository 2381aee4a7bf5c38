"""What labels mean: which are the same, which are missing, and which class is positive."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence

from nas3d.artifacts.files import naturally
from nas3d.errors import Nas3dError

_MISSING = re.compile(
    r"|n[./ ]?[ad]|#n/a|nan|null|<na>|\?+|[-\u2013\u2014]+"
    r"|unk(nown)?|missing|pending|tb[cd]|unlabell?ed"
    r"|not[ _-]?(done|known|available|assessed|applicable|recorded|reported|performed|specified)"
)
_NEGATIVE = re.compile(
    r"no|false|none|neg(ative)?|-|normal|benign|controls?|healthy|absent|no finding"
)
_POSITIVE = re.compile(r"1|y(es)?|true|x|pos(itive)?|\+|present|[\u2713\u2714]")
NO_FINDING, ANY_FINDING = "no finding", "any finding"


def name_key(name: str) -> str:
    """The same for 'COVID' and 'covid', and for '1' and '1.0'."""
    words = unicodedata.normalize("NFKC", name).casefold().rstrip(".\0").split()
    return re.sub(r"^(\d+)[.,]0+$", r"\1", " ".join(words))


def class_key(label: str) -> str:
    """As `name_key`, and the same for a list of findings in any order."""
    key = name_key(label).replace("\u2212", "-")
    findings = re.split(r"[;|&]|,(?!\d)|(?<=\w) ?\+ ?(?=\w)| and ", key)
    return "; ".join(sorted({finding.strip() for finding in findings} - {""}))


def missing_labels(labels: Collection[str]) -> set[str]:
    """A dash is a class only beside a plus."""
    signs = "+" in map(class_key, labels)
    keys = {label: class_key(label) for label in labels}
    return {x for x, key in keys.items() if _MISSING.fullmatch(key) and not (signs and key == "-")}


def ticks(cells: Sequence[str]) -> list[bool | None] | None:
    """A column as yes, no or unknown, if it is one. Blanks mean no where nothing else says no."""
    keys, missing = list(map(class_key, cells)), missing_labels(set(cells))
    meanings: dict[str, bool | None] = {}
    for cell, key in dict(zip(cells, keys, strict=True)).items():
        if _POSITIVE.fullmatch(key):
            meanings[key] = True
        elif key in ("0", "n") or _NEGATIVE.fullmatch(key):
            meanings[key] = False
        elif cell in missing:
            meanings[key] = None
        else:
            return None
    if False not in meanings.values():
        meanings[""] = False
    return [meanings[key] for key in keys]


def finding_classes(name: str) -> list[str]:
    return [f"no {name}", name]


def is_healthy(name: str) -> bool:
    return bool(_NEGATIVE.fullmatch(class_key(name)))


def commonest_spellings(names: Sequence[str], keys: Sequence[str]) -> list[str]:
    """For each name, the commonest of those that have its key."""
    usual: dict[str, str] = {}
    for (name, key), _ in Counter(zip(names, keys, strict=True)).most_common():
        usual.setdefault(key, name)
    return [usual[key] for key in keys]


def positive_class(classes: Collection[str], named: str | None = None) -> str | None:
    """The class that is `named`, or else the one beside 'normal', 'no' or the like, if any."""
    by_key = {class_key(name): name for name in classes}
    if named is not None:
        if len(classes) != 2 or class_key(named) not in by_key:
            raise Nas3dError(
                f"positive={named} must name one of two classes, and these are {', '.join(classes)}"
            )
        return by_key[class_key(named)]
    if set(by_key) == {"0", "1"}:
        return by_key["1"]
    denied = {key for key in by_key if key.startswith("no ") and key[3:] in by_key}
    others = [name for key, name in by_key.items() if not is_healthy(key) and key not in denied]
    return others[0] if len(classes) == 2 and len(others) == 1 else None


def ordered_classes(labels: Collection[str], positive: str | None = None) -> list[str]:
    """By name, but with a healthy class first and the `positive` one last."""

    def place(name: str) -> tuple[bool, bool, str]:
        return name == positive, not is_healthy(name), naturally(name)

    return sorted(labels, key=place)
