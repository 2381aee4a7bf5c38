"""Progress with time left, on standard error."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

_BAR = "{desc} {bar:20} {n}/{total}, {elapsed} spent, {remaining} left{postfix}"


def speaks() -> bool:
    """Of the ranks that torchrun starts, only the first does."""
    return os.environ.get("RANK", "0") == "0" or "TORCHELASTIC_RUN_ID" not in os.environ


def progress(
    title: str, total: int | None, done: int = 0, items: Iterable[Any] | None = None
) -> tqdm:
    """A bar on a terminal; a line every half minute in a log."""
    return tqdm(
        items,
        desc=title,
        disable=not speaks(),
        total=total,
        initial=done,
        smoothing=0.02,
        mininterval=0.2 if sys.stderr.isatty() else 30,
        maxinterval=60,
        bar_format=_BAR if total else "{desc} {n}, {elapsed} spent",
    )
