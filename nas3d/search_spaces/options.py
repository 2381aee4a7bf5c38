"""A space's own options, which a config gives as text."""

from __future__ import annotations

from nas3d.errors import Nas3dError


def one_of(name: str, given: object, *allowed: object) -> str:
    """`given` as lower-case text."""
    texts = [str(option) for option in allowed]
    if (text := str(given).lower()) not in texts:
        raise Nas3dError(f"space_options: {name} must be one of {', '.join(texts)}, not '{given}'")
    return text
