"""Other searchers than our evolution: random draws, and nni's tuners in this process."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from functools import partial
from pkgutil import resolve_name
from typing import Any, TypedDict

import numpy as np

from nas3d.errors import Nas3dError
from nas3d.extraction.evolution import evolve
from nas3d.space import Arch, Option, Space

Searcher = Callable[..., list[Arch]]
_NNI = {
    "nni-tpe": "tpe_tuner:TpeTuner",
    "nni-evolution": "evolution_tuner:EvolutionTuner",
    "nni-random": "random_tuner:RandomTuner",
}
# nni 3.0 holds typeguard to a release that does not import on Python 3.14. It runs on later ones.
_INSTALL_NNI = "pip install '.[nni]' && pip install --upgrade typeguard"
_MOST_TPE_TRIALS = 300  # each costs as much as all before it
_UNFIT = 1e6


class NniChoice(TypedDict):
    _type: str
    _value: list[Option]


def nni_search_space(space: Space) -> dict[str, NniChoice]:
    return {name: {"_type": "choice", "_value": list(o)} for name, o in space.choices.items()}


def searcher_named(name: str) -> Searcher:
    """Each takes what `evolve` takes, and gives the subnets that fit, best first."""
    if name.lower() in _NNI:
        try:
            kind = resolve_name(f"nni.algorithms.hpo.{_NNI[name.lower()]}")
        except ImportError as error:
            raise Nas3dError(f"{name} needs nni. In a clone, run: {_INSTALL_NNI}") from error
        return partial(_tune, kind)
    if name.lower() not in (own := {"evolution": evolve, "random": _draw}):
        raise Nas3dError(f"unknown searcher '{name}'; there are {', '.join([*own, *_NNI])}")
    return own[name.lower()]


def _draw(
    space: Space,
    error: Callable[[Arch], float],
    fits: Callable[[Arch], bool],
    rng: np.random.Generator,
    ancestors: Iterable[Arch],
    trials: int,
) -> list[Arch]:
    drawn = [*ancestors, *(space.sample(rng, rng.random()) for _ in range(trials))]
    return sorted(filter(fits, drawn), key=error)[:24]


def _tune(
    kind: Any,
    space: Space,
    error: Callable[[Arch], float],
    fits: Callable[[Arch], bool],
    rng: np.random.Generator,
    ancestors: Iterable[Arch],
    trials: int,
) -> list[Arch]:
    from nni import NoMoreTrialError

    logging.getLogger("nni").setLevel(logging.ERROR)
    seed, found = int(rng.integers(2**31)), list(filter(fits, ancestors))
    if kind.__name__ == "EvolutionTuner":  # it takes no seed
        tuner = kind(optimize_mode="minimize", population_size=24)
    else:
        tuner = kind(optimize_mode="minimize", seed=seed)
    tuner.update_search_space(nni_search_space(space))
    for trial in range(min(trials, _MOST_TPE_TRIALS) if kind.__name__ == "TpeTuner" else trials):
        try:
            parameters = tuner.generate_parameters(trial)
        except NoMoreTrialError:
            break
        arch = space.check(parameters)
        if fitting := fits(arch):
            found.append(arch)
        # Among those that do not fit, the less accurate is the smaller, and so nearer to fitting.
        tuner.receive_trial_result(
            trial, parameters, error(arch) if fitting else _UNFIT - error(arch)
        )
        tuner.trial_end(trial, True)
    return sorted(found, key=error)[:24]
