"""What the stereo supernet and its search are worth, for docs/benchmarks.md.

NAS3D_DATA=DATA python benchmarks/supernet.py FOLDER [PART ...]
"""

import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from common import data, run_parts, table

import nas3d
from nas3d.artifacts.run import read_scores
from nas3d.backends.registry import local_target
from nas3d.backends.timing import time_in_turn
from nas3d.extraction.accuracy import AccuracyModel
from nas3d.extraction.devices import ThisMachine
from nas3d.extraction.evolution import evolve
from nas3d.extraction.subnets import Subnets
from nas3d.extraction.tuners import searcher_named
from nas3d.pipelines.plan import size_step
from nas3d.space import Arch, Space
from nas3d.train.config import fresh_space, load_config
from nas3d.train.elastic import Sandwich
from nas3d.train.finished import TrainedRun
from nas3d.train.schedule import Moment
from nas3d.train.strategy import Strategy
from nas3d.train.trainer import Trainer

BUDGETS_MS = (25, 70, 180)
SEARCHERS = ("evolution", "random", "nni-tpe", "nni-evolution", "nni-random")
Measure = Callable[[Arch], float]


@cache
def shipped() -> tuple[Space, Measure, Measure]:
    """The space, and a subnet's predicted error and milliseconds."""
    run = TrainedRun.open()
    subnets = Subnets(run.task, run.space)
    latency = ThisMachine(subnets, local_target("cpu")).latency
    error = AccuracyModel(run.space, read_scores(run.folder), run.task.error)
    return run.space, error, lambda arch: latency(subnets.cost(arch))


def within(budget_ms: float) -> Callable[[Arch], bool]:
    return lambda arch: shipped()[2](arch) <= budget_ms


def uniform(space: Space, size: float) -> Arch:
    """Every choice that far from its first option to its last."""
    return {name: o[round(size * (len(o) - 1))] for name, o in space.choices.items()}


def searchers(_: Path) -> None:
    (space, error, _ms), rows = shipped(), {}
    for name in SEARCHERS:
        search, start = searcher_named(name), time.monotonic()
        trials = 270 if name == "evolution" else 300  # which draws a tenth more to begin with
        found = [
            [
                error(search(space, error, fits, rng, [space.smallest()], trials)[0])
                for rng in map(np.random.default_rng, range(5))
            ]
            for fits in map(within, BUDGETS_MS[:2])
        ]
        figures = np.column_stack([np.mean(found, 1), np.std(found, 1, ddof=1)])
        rows[name] = [*figures.ravel(), (time.monotonic() - start) / 10]
    columns = [f"{ms} ms: {what}" for ms in BUDGETS_MS[:2] for what in ("mean", "deviation")]
    table(["Predicted bad-2 %", *columns, "Seconds"], rows)


def pays(_: Path) -> None:
    """On validation scenes of another seed than those that fitted the error model."""
    (space, error, ms), rng, rows = shipped(), np.random.default_rng(0), {}
    task = load_config("stereo", {"seed": 1, "calibration_batches": 3, "validation_scenes": 16})[1]
    for budget in BUDGETS_MS:
        fits = within(budget)
        scaled = [*filter(fits, (uniform(space, size) for size in np.linspace(0, 1, 41)))][-1]
        drawn = [*filter(fits, (space.sample(rng) for _ in range(400)))][:7]
        archs = [evolve(space, error, fits, rng, trials=1200)[0], scaled, *drawn]
        ours, even, *others = (task.validate(task.subnet(space, a))["bad2"] for a in archs)
        rows[f"{budget} ms"] = [ours, np.median(others), even, ms(scaled)]
    table(["Bad-2 %", "Searched", "Median of 7 random", "Uniformly scaled", "Its ms"], rows)


def gaps(_: Path) -> None:
    """The front, by the two models, over the subnets that searches at many budgets find."""
    (space, error, ms), rng = shipped(), np.random.default_rng(0)
    found: list[Arch] = [space.smallest(), space.largest()]
    for budget in np.geomspace(1.1 * ms(found[0]), ms(found[1]), 40):
        found += evolve(space, error, within(budget), rng, trials=1200)
    points = np.array(sorted({(ms(arch), error(arch)) for arch in found}))
    front = points[points[:, 1] == np.minimum.accumulate(points[:, 1]), 0]
    row = [len(front), front[0], front[-1], 100 * (np.max(front[1:] / front[:-1]) - 1)]
    table(["Predicted", "Subnets", "From ms", "To ms", "Widest gap %"], {"The front": row}, 1)


def sharing(folder: Path) -> None:
    keys = {"steps": 500, "threads": 1, "device": "cpu", "report": "no", "scored_subnets": 2}
    keys |= {"data": data() / "middlebury/2006", "real_share": 0.15, "calibration_batches": 3}
    nas3d.search("stereo", folder / "shared", **keys)
    shared, rows = TrainedRun.open(folder / "shared"), {}
    for size in (0.0, 0.6):
        arch = {**uniform(shared.space, size), "resolution": 1.0}
        nas3d.search("stereo", folder / f"alone-{size}", **keys, pinned=arch)
        rows[f"Size {size}"] = [
            run.task.validate(run.task.subnet(run.space, arch))["bad2"]
            for run in (shared, TrainedRun.open(folder / f"alone-{size}"))
        ]
    table([f"Bad-2 % after {keys['steps']} steps", "Extracted", "Trained alone"], rows)


def step(_: Path) -> None:
    config, task = load_config("stereo", {})
    space, now = fresh_space(config, task), Moment(done=0.5, rate=0.0)
    sandwich, shards = Sandwich(space, task, config), [(0, [task.training_batch(0)])]
    ends = [sandwich.arch, sandwich.smallest]
    drawn: list[Arch] = [space.sample(np.random.default_rng(0)) | sandwich.pinned]
    sandwich.archs = lambda rng, now: (ends, drawn)  # type: ignore[method-assign]
    strategies = [sandwich, *(Strategy(space, task, arch) for arch in ends + drawn)]
    plan = size_step(config, task, torch.device("cpu"), 1)
    trainers = [Trainer(each, config, torch.device("cpu"), plan) for each in strategies]
    calls = {str(n): partial(trainer.step, shards, now) for n, trainer in enumerate(trainers)}
    together, *apart = (timing.median_ms for timing in time_in_turn(calls, 10, 2).values())
    row = [together, sum(apart), together / sum(apart)]
    table(["ms", "A supernet's", "Its three subnets'", "Ratio"], {"Step": row})


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_parts(__doc__, {part.__name__: part for part in (searchers, pays, gaps, sharing, step)})
