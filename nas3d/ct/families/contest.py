"""The search for one finding and fold: short trials of the families, then the best one's training.

Each network has a folder with its plan, so a search that stops goes on where it was.
"""

from __future__ import annotations

import itertools
import logging
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nas3d.artifacts.files import read_json, write_json
from nas3d.artifacts.run import SEARCH, Plan
from nas3d.ct.families.family import Family, Whole
from nas3d.ct.families.focal import Focal
from nas3d.ct.families.local import Local
from nas3d.ct.families.members import MEMBER, Candidate, Member, calibrated, ranked, tied, view_of
from nas3d.ct.families.slices import Slices
from nas3d.ct.task import CtTask
from nas3d.search_spaces.ct_families import ON_SLICES
from nas3d.search_spaces.slice_ct import is_cube
from nas3d.space import Arch, Option, Space
from nas3d.train.candidates import SEARCH_STEPS
from nas3d.train.config import Config, pinned_choices
from nas3d.train.device import pick_device, pick_precision
from nas3d.train.gumbel import Table, likely_archs

FAMILIES: dict[str, type[Family]] = {
    "local": Local,
    "whole": Whole,
    "slices": Slices,
    "focal": Focal,
}
PLAN = "plan.json"
_TRIAL_STEPS = 0.3  # of `steps`, where a run has those instead of minutes
_TRIALS_SHARE = 0.6  # of the time
_STRETCH = 2  # of a trial's share, to reach its fewest steps while nothing has learnt
_GUMBEL_SHARE = 0.1  # of the time that is left after the trials
# Of the whole run's time that is left, as all folds and findings share the encoder's features.
_ENCODER_SHARE, _HASTY_ENCODER_SHARE = 0.5, 0.2
_GUESSING, _LEARNT, _WELL_LEARNT, _SOLVED = 0.95, 0.85, 0.5, 0.1  # of a guess's log loss
_MOST_NETWORKS = 16  # that are trained in full
log = logging.getLogger("nas3d")


class Planned(NamedTuple):
    arch: Arch
    steps: int
    stage: str
    """trial or full"""


def family_task(task: CtTask, arch: Arch, config: Config, number: int = 0) -> Family:
    """That trains the run's network of that `number`."""
    view = dict(view_of(dict(arch)))
    seed = (task.seed + 7919 * number) % 2**32
    arguments = task.options, seed, task.data, task.folder, task.test_fold, task.finding
    family = FAMILIES[str(arch["family"])](*arguments, view, pick_device(config))
    return replace(family, precision=pick_precision(config, family, family.device))


@dataclass
class Contest:
    task: CtTask
    space: Space
    folder: Path
    config: Config
    plan: Plan
    deadline: float
    run_deadline: float
    log_costs: Table
    windows: list[str]
    """The likeliest first."""
    skipped: dict[str, str]
    """Why some families are not tried."""
    members: list[Member] = field(default_factory=list)
    _seconds: float = 0.0
    _after_trials: list[Member] = field(default_factory=list)
    _step_seconds: dict[object, float] = field(default_factory=dict)

    def run(self) -> list[Candidate]:
        self._seconds = self.deadline - time.monotonic()
        for number in itertools.count(1):
            folder, start = self.folder / f"network-{number}", time.monotonic()
            if (folder / PLAN).exists():
                planned = Planned(**read_json(folder / PLAN, {"arch": dict}, sealed=True))
            elif found := self._next():
                write_json(folder / PLAN, (planned := found)._asdict(), sealed=True)
            else:
                break
            if (folder / MEMBER).exists():
                self.deadline -= Member.load(folder).seconds
            else:
                self._train(folder, planned, number, start).save(self.task.run_folder)
            self.members.append(Member.load(folder))
            if planned.stage == "full":
                self._after_trials.append(self.members[-1])
        return self._ranked()

    def _ranked(self) -> list[Candidate]:
        data = self.task.scans
        return ranked(self.members, data.labels, data.patients, self.config.strategy == "random")

    def _train(self, folder: Path, planned: Planned, number: int, start: float) -> Member:
        family = family_task(self.task, planned.arch, self.config, number)
        plan = self.plan | {"steps": planned.steps}
        arch, scans, logits = family.fit(folder, self.config, plan, planned.arch)
        calibration = calibrated(logits, self.task.scans.labels[scans])
        if len(scans):
            auc = self.task.metrics_of(scans, logits).get("auc", math.nan)
            log.info("%s: validation AUC %.3f", ", ".join(map(str, family.view.values())), auc)
        return Member(
            folder.relative_to(self.task.run_folder).as_posix(),
            dict(arch),
            planned.steps,
            time.monotonic() - start,
            calibration.scale,
            calibration.offsets,
            scans.tolist(),
            calibration.applied(logits).tolist(),
        )

    @property
    def _left(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def _pinned(self) -> Mapping[str, Option]:
        return pinned_choices(self.config, self.space)

    def _next(self) -> Planned | None:
        if self.config.strategy == "random":
            return self._random_trial()
        tried = {view_of(member.arch) for member in self.members}
        for arch in () if self._after_trials else self._trial_archs():
            if view_of(dict(arch)) not in tried and (trial := self._trial(arch)):
                return trial
        if not self.members:
            return self._last_resort()
        return next(filter(None, itertools.starmap(self._full, self._due())), None)

    def _open_families(self) -> list[str]:
        data = self.task.scans
        for split in ("train", "val"):
            if len(set(data.labels[data.within(split)])) < len(data.cohort.classes):
                reason = "its training or validation patients lack a class"
                trained = (str(name) for name in self.space.choices["family"] if name != "slices")
                self.skipped = dict.fromkeys(trained, reason) | self.skipped
        offered = set(self.space.choices["family"]) - set(self.skipped)
        names = [n for n in FAMILIES if n in offered and self._pinned.get("family", n) == n]
        # Slice features of whole scans are dear, unless several contests share them.
        shared = len(self.task.folds()) > 1 or self.task.finding > 0
        cheap = shared or is_cube(data.cohort.preprocessing.size)
        return sorted(names, key=lambda name: cheap and name not in ON_SLICES)

    def _first_arch(self, family: str) -> Arch:
        middle = {name: options[len(options) // 2] for name, options in self.space.choices.items()}
        return middle | {"family": family, "window": self.windows[0], **self._pinned}

    def _trial_archs(self) -> Iterator[Arch]:
        """Each family once. Then the best one's other views; or anyone's, if none has learnt."""
        yield from map(self._first_arch, self._open_families())
        most = len(self.space.choices["family"]) + self.config.candidates - 1
        if not self.members or len(self.members) >= most:
            return
        best = self._ranked()[0]
        if self._learnt(_SOLVED) or (self._learnt(_GUESSING) and self._was_hurried(best)):
            return
        for candidate in [best] if self._learnt(_GUESSING) else self._hopeful():
            changes: list[dict[str, Option]] = [{"window": name} for name in self.windows]
            if candidate.family == "local":
                changes = [{"local.voxel": "fine"}, *changes, {"local.voxel": "coarse"}]
            for change in changes:
                arch = candidate.votes[0][0].arch | change | dict(self._pinned)
                seen = [
                    self._family(member.arch).cache
                    for member in self.members
                    if member.family == arch["family"]
                ]
                if self._family(arch).cache not in seen and self._has_time_for_trials():
                    yield arch

    def _learnt(self, share: float) -> bool:
        """Whether the best candidate's log loss is under that `share` of a guess's."""
        return bool(self.members) and self._ranked()[0].judged.loss < share * self._guess

    @property
    def _guess(self) -> float:
        return math.log(len(self.task.cohort.classes))

    def _was_hurried(self, candidate: Candidate) -> bool:
        """Whether its trial was cut short, so that more steps will pay better than other views."""
        needed = FAMILIES[candidate.family].trial_steps[1]
        return self.config.minutes is not None and candidate.votes[0][0].steps < needed

    def _hopeful(self) -> list[Candidate]:
        """Best first; but if none has learnt, a local network, as it is the slowest to start."""
        lost = not self._learnt(_GUESSING)
        return sorted(self._ranked(), key=lambda candidate: lost and candidate.family != "local")

    def _has_time_for_trials(self) -> bool:
        return self.config.minutes is None or self._left > (1 - _TRIALS_SHARE) * self._seconds

    def _family(self, arch: Arch) -> Family:
        return family_task(self.task, arch, self.config)

    def _step(self, arch: Arch) -> float:
        """Seconds for a step: as its view's last network took, or else as rehearsed."""
        view = view_of(dict(arch))
        if alike := [m for m in self.members if view_of(m.arch) == view and m.steps]:
            return alike[-1].seconds / alike[-1].steps
        if view not in self._step_seconds:
            self._step_seconds[view] = self._family(arch).step_seconds(self.config, self.plan, arch)
        return self._step_seconds[view]

    def _trial(self, arch: Arch) -> Planned | None:
        """Unless there is no time for one."""
        family, name = self._family(arch), str(arch["family"])
        least, most = family.trial_steps
        if self.config.minutes is None:
            return Planned(arch, most and math.ceil(_TRIAL_STEPS * self.plan["steps"]), "trial")
        first = all(member.family != name for member in self.members)
        steps, setup = 0, family.setup_seconds()
        run_left = self.run_deadline - time.monotonic()
        share = _ENCODER_SHARE if first and not self._learnt(_WELL_LEARNT) else _HASTY_ENCODER_SHARE
        enough = not setup or setup <= share * run_left
        if enough and most:
            seconds = min(family.trial_share * self._seconds, self._left)
            steps = max(least, min(most, int(seconds / self._step(arch))))
            stretch = 1 if self._learnt(_LEARNT) else _STRETCH
            enough = steps * self._step(arch) <= min(stretch * seconds, self._left)
        if enough and setup:  # all that follow pay their share
            self.deadline += setup * (1 - self._left / run_left)
        if not enough and first:
            self.skipped[name] = "the minutes are too few for it"
        return Planned(arch, steps, "trial") if enough else None

    def _last_resort(self) -> Planned:
        """No family has the time or the patients that it needs, so one gets what there is."""
        arch = self._first_arch("whole")
        self.skipped.pop(str(arch["family"]), None)
        if arch["family"] == "slices":
            return Planned(arch, 0, "full")
        steps = self.plan["steps"] or max(1, int(0.8 * self._left / self._step(arch)))
        return Planned(arch, min(steps, int(self._family(arch).most_steps())), "full")

    def _due(self) -> list[tuple[Candidate, float]]:
        """The best candidate that is trained in steps, and the seconds that it may have.

        Families that tie, and have learnt, get equal time. The one that has had least is first.
        """
        trained = [c for c in self._hopeful() if c.votes[0][0].steps]
        rivals = tied(trained) if trained and self.config.minutes else []
        rivals = [c for c in rivals if c.score < _LEARNT * self._guess] or trained[:1]
        spent = {
            c.family: sum(m.seconds for m in self.members if m.family == c.family) for c in rivals
        }
        each = (self._left + sum(spent.values())) / max(1, len(spent))
        rivals.sort(key=lambda candidate: spent[candidate.family])
        return [(c, min(self._left, each - spent[c.family])) for c in rivals]

    def _full(self, best: Candidate, seconds: float) -> Planned | None:
        """Another network of its family, on the view of the first; unless there is no time."""
        if (done := len(self._after_trials)) >= (_MOST_NETWORKS if self.config.minutes else 1):
            return None
        own = [member for member in self._after_trials if member.family == best.family]
        member = own[0] if own else best.votes[0][0]
        family, arch = self._family(member.arch), member.arch
        if self.config.minutes is None:
            return Planned(
                self._searched(family, self.plan["steps"])[0], self.plan["steps"], "full"
            )
        step, trial = self._step(arch), family.trial_steps[1]
        if seconds / step < min(trial, best.votes[0][0].steps) / 2:
            return None
        searched = min(_GUMBEL_SHARE * seconds / step / 2, trial / 2) / SEARCH_STEPS
        end = time.monotonic() + seconds
        archs = self._searched(family, math.ceil(searched))
        affordable = 0.95 * (end - time.monotonic()) / step
        networks = max(math.ceil(affordable / family.most_steps()), min(2, affordable // trial))
        steps = min(affordable / max(1, min(networks, _MOST_NETWORKS - done)), family.most_steps())
        return Planned(archs[len(own) % len(archs)], max(1, int(steps)), "full")

    def _searched(self, family: Family, steps: int) -> list[dict[str, Option]]:
        """The likeliest architecture by a Gumbel-softmax search, and draws. A family has one."""
        if not family.has_layers:
            return [self.space.smallest() | dict(family.view)]
        config = replace(family.configured(self.config), phases=())
        folder = self.folder / SEARCH / str(family.view["family"])
        phases = replace(family.phases(folder, config, self.plan | {"steps": steps}), config=config)
        space = replace(family).space
        probabilities = phases.search(space, self.log_costs)
        return likely_archs(space, probabilities, _MOST_NETWORKS, config.seed)

    def _random_trial(self) -> Planned | None:
        """Uniform draws from the whole space, for all of the time."""
        if self.config.minutes is None and len(self.members) >= 2 * self.config.candidates:
            return None
        rng = np.random.default_rng([self.config.seed, len(self.members)])
        for _ in range(10):
            if not (families := self._open_families()) or self._left <= 0:
                break
            arch = self.space.sample(rng) | {"family": str(rng.choice(families)), **self._pinned}
            if trial := self._trial(arch):
                return trial
            self.skipped.pop(str(arch["family"]), None)
        return None if self.members else self._last_resort()
