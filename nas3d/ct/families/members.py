"""The networks that a contest has trained, and which of them its ensemble keeps."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from nas3d.artifacts.files import read_json, write_json
from nas3d.ct.calibration import Calibration
from nas3d.space import Option

MEMBER = "member.json"
View = tuple[tuple[str, Option], ...]


def view_of(arch: dict[str, Option]) -> View:
    """What makes two networks the same candidate."""
    names = ["family", "window", *(["local.voxel"] if arch["family"] == "local" else [])]
    return tuple((name, arch[name]) for name in names)


def calibrated(logits: np.ndarray, labels: np.ndarray) -> Calibration:
    """For equally common classes, which puts every network's logits on one scale."""
    return Calibration.fit(logits, labels, np.full(logits.shape[1], 1 / logits.shape[1]))


@dataclass(frozen=True)
class Member:
    folder: str
    """Its network's, from the run's."""
    arch: dict[str, Option]
    steps: int
    seconds: float
    scale: float
    offsets: list[float]
    """With `scale`, what calibrates its logits."""
    scans: list[int]
    logits: list[list[float]]
    """Calibrated, of those `scans`, which it has not learnt from."""

    def save(self, run: Path) -> None:
        write_json(run / self.folder / MEMBER, asdict(self), sealed=True, indent=None)

    @classmethod
    def load(cls, folder: Path) -> Member:
        return cls(**read_json(folder / MEMBER, {"arch": dict, "logits": list}, sealed=True))

    @property
    def family(self) -> str:
        return str(self.arch["family"])


Votes = Sequence[tuple[Member, float]]  # with their weights


def held_out(votes: Votes, whole: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """The scans that the `whole` ensemble holds out, or else any part, and their mean logits."""
    sets = [set(member.scans) for member, _ in votes]
    scans = np.array(sorted(set.intersection(*sets) if whole else set.union(*sets)), int)
    logits, weights = np.zeros((len(scans), len(votes[0][0].offsets))), np.zeros((len(scans), 1))
    for member, weight in votes:
        _, here, there = np.intersect1d(scans, np.array(member.scans, int), return_indices=True)
        logits[here] += weight * np.reshape(member.logits, (-1, logits.shape[1]))[there]
        weights[here] += weight
    return scans, logits / weights


def by_steps(members: Iterable[Member]) -> Votes:
    """A network counts for as much as it was trained. The weights add up to 1."""
    members = sorted(members, key=lambda member: -member.steps)
    total = sum(max(member.steps, 1) for member in members)
    return [(member, max(member.steps, 1) / total) for member in members]


class Judged(NamedTuple):
    loss: float
    """The log loss, were all classes equally common."""
    error: float
    """Its standard error."""

    @classmethod
    def of(cls, logits: np.ndarray, labels: np.ndarray, patients: np.ndarray) -> Judged:
        classes = logits.shape[1]
        if len(set(labels.tolist())) < classes:
            return cls(math.log(classes), 0)
        losses = -log_softmax(logits, axis=1)[np.arange(len(labels)), labels]
        each = [(losses[labels == c], len(set(patients[labels == c]))) for c in range(classes)]
        # One case more, as far off as a guess, keeps a lucky few from seeming certain.
        variance = sum((n * own.var() + math.log(classes) ** 2) / n**2 for own, n in each)
        return cls(float(np.mean([own.mean() for own, _ in each])), math.sqrt(variance) / classes)


class Candidate(NamedTuple):
    """The networks of one family and view, as an ensemble."""

    view: View
    votes: Votes
    judged: Judged

    @property
    def family(self) -> str:
        return self.votes[0][0].family

    @property
    def score(self) -> float:
        """A loss that few patients vouch for is taken to be higher."""
        return self.judged.loss + self.judged.error


def ranked(
    members: Iterable[Member], labels: np.ndarray, patients: np.ndarray, alone: bool = False
) -> list[Candidate]:
    """Best first. If `alone`, each network is a candidate by itself."""
    groups = defaultdict(list)
    for member in members:
        groups[view_of(member.arch), member.folder * alone].append(member)
    candidates = []
    for (view, _), own in groups.items():
        scans, logits = held_out(votes := by_steps(own))
        candidates.append(Candidate(view, votes, Judged.of(logits, labels[scans], patients[scans])))
    return sorted(candidates, key=lambda candidate: candidate.score)


def tied(candidates: Sequence[Candidate]) -> list[Candidate]:
    """The best, and those that beat a guess and that validation cannot tell from it."""
    best, *others = candidates
    guess = math.log(len(best.votes[0][0].offsets))
    near = [
        c
        for c in others
        if c.score - best.score <= math.hypot(best.judged.error, c.judged.error)
        and c.judged.loss < guess
    ]
    return [best, *near]


def kept(candidates: Sequence[Candidate]) -> Votes:
    """The networks of the `tied` candidates. Each family among them has the same weight."""
    families: dict[str, list[Member]] = defaultdict(list)
    for candidate in tied(candidates):
        families[candidate.family] += [member for member, _ in candidate.votes]
    votes = [
        (m, weight / len(families)) for own in families.values() for m, weight in by_steps(own)
    ]
    return sorted(votes, key=lambda vote: view_of(vote[0].arch) != candidates[0].view)
