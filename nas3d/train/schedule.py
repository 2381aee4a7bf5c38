"""Where a step lies in its run: its phase, and its share of the learning rate."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from nas3d.artifacts.config import at_least, between

Decay = Literal["linear", "cosine", "halving"]
_WARM_UP_STEPS = 50
_DECAY_SHARE = 0.7


@dataclass(frozen=True, kw_only=True)
class Phase:
    """A stretch of training, with a fresh optimiser and schedule. Lengths are in epochs."""

    epochs: float = at_least(1e-3, default=1)
    rate: float = at_least(0, default=1)
    warm_up: float = at_least(0, default=0)
    halve_every: float = at_least(1e-3, default=10)
    unlock: tuple[str, ...] = ()
    subnets: int = at_least(1, default=1)
    ends_share: float = between(0, 1, default=0.0)
    sort_channels: bool = False
    loss_weights: tuple[float, ...] = at_least(0, default=())


class Moment(NamedTuple):
    done: float
    """Of the whole run, from 0 to 1."""
    number: int = 0
    phase: Phase = Phase()
    starts_phase: bool = False
    rate: float = 1.0


def moment(step: int, steps: int, phases: tuple[Phase, ...], decay: Decay) -> Moment:
    """Every phase gets a step at least, if there are that many, and otherwise its share."""
    phases = phases or (Phase(),)
    spare, lengths = max(steps - len(phases), 0), [phase.epochs for phase in phases]
    reached = itertools.accumulate(lengths)
    ends = [n + round(spare * epochs / sum(lengths)) for n, epochs in enumerate(reached, start=1)]
    number = next(n for n, end in enumerate(ends) if step < end)
    phase, start = phases[number], ends[number - 1] if number else 0
    inside, length = step - start, ends[number] - start
    warm_up = length * phase.warm_up / phase.epochs
    if decay == "linear":
        warm_up = warm_up or min(_WARM_UP_STEPS, length / 10)
        factor = min(1, (length - inside) / (_DECAY_SHARE * length))
    elif decay == "cosine":
        factor = 0.5 + 0.5 * math.cos(math.pi * max(0, inside - warm_up) / max(1, length - warm_up))
    else:
        factor = 0.5 ** (inside / length * phase.epochs // phase.halve_every)
    factor = min(factor, (inside + 1) / max(warm_up, 1e-9))
    return Moment(step / steps, number, phase, inside == 0 and number > 0, phase.rate * factor)
