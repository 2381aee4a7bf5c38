"""Where an extracted subnet lies among those that its run scored."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from nas3d.amounts import spread
from nas3d.artifacts.bundle import Frontier
from nas3d.artifacts.run import Score
from nas3d.extraction.accuracy import AccuracyModel
from nas3d.extraction.devices import Device
from nas3d.extraction.selection import Candidate

_COUNTED_SUBNETS = 40


def frontier(
    device: Device, scores: Sequence[Score], chosen: Candidate, profiled: bool
) -> Frontier:
    """Unless the device was `profiled`, time is taken to follow the multiply-adds."""
    subnets, error = device.subnets, operator.itemgetter(device.subnets.task.objective)
    price = device.latency if profiled else operator.itemgetter("macs")
    scale, least, points = chosen.timing.median_ms / price(chosen.exported.cost), math.inf, []
    for score in spread(sorted(scores, key=lambda s: error(s["figures"])), _COUNTED_SUBNETS):
        if (milliseconds := scale * price(subnets.cost(score["arch"]))) < least:
            least = milliseconds
            points.append([round(milliseconds, 2), round(error(score["figures"]), 4)])
    own = AccuracyModel(subnets.space, list(scores), error)(chosen.exported.arch)
    return Frontier(subnets=points[::-1], predicted_error=round(float(own), 4))
