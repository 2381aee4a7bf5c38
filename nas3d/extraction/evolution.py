"""Evolutionary search for the subnet of least error among those that fit."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from nas3d.space import Arch, Option, Space

_POPULATION = 24


def evolve(
    space: Space,
    error: Callable[[Arch], float],
    fits: Callable[[Arch], bool],
    rng: np.random.Generator,
    ancestors: Iterable[Arch] = (),
    trials: int = 1500,
) -> list[Arch]:
    """The last population, best first; empty if nothing fits.

    `fits` is the dearer question, so only a child that would join the population is asked it.
    """
    population: list[tuple[float, Arch]] = []
    tried: set[tuple[Option, ...]] = set()

    def offer(arch: Arch) -> None:
        if (key := tuple(arch.values())) in tried:
            return
        tried.add(key)
        score = error(arch)
        if len(population) == _POPULATION and score >= population[-1][0]:
            return
        # An equal score means a twin that differs only in choices without effect.
        if all(score != other for other, _ in population) and fits(arch):
            population.append((score, arch))
            population.sort(key=lambda member: member[0])
            del population[_POPULATION:]

    for arch in (*ancestors, space.smallest(), space.largest()):
        offer(arch)
    for size in np.linspace(0, 1, trials // 10):
        offer(space.sample(rng, size))
    for _ in range(trials if population else 0):
        first, second = (population[int(len(population) * rng.random() ** 2)][1] for _ in range(2))
        offer(_child(space, first, second if rng.random() < 0.3 else first, rng))
    return [arch for _, arch in population]


def _child(space: Space, first: Arch, second: Arch, rng: np.random.Generator) -> Arch:
    """A mix of two parents, with a few choices moved up and down in turn, which trades cost."""
    child = {name: (first if rng.random() < 0.5 else second)[name] for name in space.choices}
    moves, direction = rng.geometric(0.4), int(rng.choice((-1, 1)))
    for name in rng.permutation(list(space.choices)).tolist():
        options = space.choices[name]
        index = options.index(child[name]) + direction
        if moves and 0 <= index < len(options):
            child[name] = options[index]
            moves, direction = moves - 1, -direction
    return child
