"""Compares a graph's outputs with those that float32 PyTorch gave."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from nas3d.artifacts.bundle import Tolerance
from nas3d.backends.runner import Feeds
from nas3d.errors import Nas3dError


def require_parity(
    found: Feeds, expected: Feeds, tolerances: Mapping[str, Tolerance], subject: str
) -> dict[str, float]:
    """How far off each output is. `subject` names what gave `found`, for the error."""
    off_by = {}
    for name, tolerance in tolerances.items():
        if not np.isfinite(found[name]).all():
            raise Nas3dError(f"{subject} is refused: its {name} holds NaN or infinity")
        off_by[name] = float(np.quantile(np.abs(found[name] - expected[name]), tolerance["share"]))
        if not off_by[name] <= tolerance["limit"]:
            unit = f" {tolerance['unit']}".rstrip()
            raise Nas3dError(
                f"{subject} is refused: its {name} differs from float32 PyTorch by "
                f"{off_by[name]:.3g}{unit}, and the limit is {tolerance['limit']:.3g}{unit}"
            )
    return off_by
