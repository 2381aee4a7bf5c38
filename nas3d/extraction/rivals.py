"""Tries this machine's other backends and precisions, whose speed may buy a better network."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from nas3d.artifacts.cache import cache_file, keep
from nas3d.artifacts.files import json_bytes, read_json
from nas3d.backends.registry import conditions, open_runner
from nas3d.backends.runner import Target
from nas3d.backends.timing import time_in_turn
from nas3d.errors import Nas3dError
from nas3d.extraction.devices import Device, Rival
from nas3d.extraction.selection import Candidate, OverBudget
from nas3d.extraction.subnets import form_of

Choose = Callable[[Device], Candidate]
_WORTH_TRYING = 0.8  # of the time: less of a gain would not make up for rounding
log = logging.getLogger("nas3d")


def best_of(
    base: Device, targets: Sequence[Target], choose: Choose, can_grow: bool
) -> tuple[Device, Candidate]:
    """What `choose` finds on `base`, or on one of `targets` if that fits or validates better.

    Unless a faster target's network `can_grow`, the others are tried only if nothing fits `base`.
    """
    try:
        chosen = choose(base)
    except OverBudget:
        for device in (Rival(base, target) for target in targets):
            with suppress(Nas3dError):
                return device, _checked(device, choose(device))
        raise
    graphs = {form_of(base.subnets.precision, base.target.backend): chosen.exported.onnx}

    def graph_for(target: Target) -> bytes:
        """Several backends may run the same one."""
        if (form := form_of(target.precision, target.backend)) not in graphs:
            graphs[form] = base.subnets.like(target=target).probe(chosen.exported.arch)
        return graphs[form]

    ratios = {t: _time_ratio(base, chosen, t, graph_for) for t in targets if can_grow}
    if ratios and ratios[target := min(ratios, key=ratios.__getitem__)] < _WORTH_TRYING:
        rival = Rival(base, target, ratios[target], chosen.exported.cost)
        name = f"{target.backend} in {target.precision}"
        try:
            other = _checked(rival, choose(rival))
            ours, theirs = _errors((base, chosen), (rival, other))
        except Nas3dError as error:
            log.info("%s is passed over: %s", name, error)
        else:
            log.info("%s has a validation error of %.3g, against %.3g", name, theirs, ours)
            if theirs < ours:
                return rival, other
    return base, chosen


def _checked(device: Device, candidate: Candidate) -> Candidate:
    device.subnets.checked(candidate.exported, device.target)
    return candidate


def _errors(*contenders: tuple[Device, Candidate]) -> list[float]:
    """Measured alike: if one of them has to be as a graph, all are."""
    as_graphs = any(device.subnets.precision == "int8" for device, _ in contenders)
    errors = []
    for device, (exported, _) in contenders:
        validate = device.subnets.validate_graph if as_graphs else device.subnets.validate
        errors.append(device.subnets.task.error(validate(exported)))
    return errors


def _time_ratio(
    base: Device, chosen: Candidate, target: Target, graph_for: Callable[[Target], bytes]
) -> float:
    """Of `chosen` on `target` to `base`. It is kept for networks of about that time."""
    setting = {
        "space": base.subnets.space.identity,
        "targets": [base.target.record(), target.record()],
        "conditions": [base.conditions, conditions(target)],
        "octave": round(math.log2(chosen.timing.median_ms)),
    }
    path = cache_file("ratio", setting, ".json")
    with suppress(OSError, Nas3dError):
        return read_json(path, {"ratio": float}, sealed=True)["ratio"]
    calls, feeds = {}, base.subnets.feeds
    try:
        for name, model, where in (
            ("base", chosen.exported.onnx, base.target),
            ("rival", graph_for(target), target),
        ):
            (runner := open_runner(model, where)).stage(feeds)
            calls[name] = partial(runner, runner.inputs)
    except Nas3dError:
        return math.inf
    times = time_in_turn(calls, rounds=30, seconds=1)
    ratio = times["rival"].median_ms / times["base"].median_ms
    keep(path, json_bytes({"ratio": ratio}, sealed=True))
    return ratio
