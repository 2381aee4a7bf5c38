"""What a contest found: its candidates, the networks that it keeps, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, cast

import numpy as np

from nas3d.artifacts.files import read_json, write_json
from nas3d.ct.families.members import Candidate, Member, Votes, held_out, kept, view_of
from nas3d.ct.preprocessing import Preprocessing

if TYPE_CHECKING:
    from nas3d.ct.families.task import FamiliesTask
    from nas3d.space import Space
    from nas3d.train.config import Config

VERDICT = "contest.json"
_MAPPING_WEIGHT = 0.2


class CandidateRow(TypedDict):
    family: str
    window: str
    voxel: list[float]
    unit: str
    networks: list[str]
    """Their folders."""
    steps: int
    patients: int
    """Held out, on whom these metrics are measured."""
    auc: float | None
    log_loss: float
    log_loss_error: float
    weight: float
    """In the ensemble."""


class Verdict(TypedDict):
    candidates: list[CandidateRow]
    """Best first."""
    votes: dict[str, float]
    skipped: dict[str, str]
    seconds: float


def voxel_of(network: Any, steps: Preprocessing) -> list[float]:
    """The sides of the voxels that a network of `ct_families` sees."""
    return np.multiply(steps.voxel, network.body.factors).round(2).tolist()


def write_verdict(
    task: FamiliesTask,
    space: Space,
    candidates: Sequence[Candidate],
    skipped: Mapping[str, str],
    config: Config,
    seconds: float,
) -> None:
    chosen = kept(candidates[:1] if config.strategy == "random" else candidates)
    votes, steps, rows = {m.folder: w for m, w in chosen}, task.cohort.preprocessing, []
    for candidate in candidates:
        members, (scans, logits) = [m for m, _ in candidate.votes], held_out(candidate.votes)
        auc = task.metrics_of(scans, logits).get("auc") if len(scans) else None
        rows.append(
            CandidateRow(
                family=candidate.family,
                window=str(members[0].arch["window"]),
                voxel=voxel_of(space.bind(members[0].arch), steps),
                unit=steps.unit,
                networks=[member.folder for member in members],
                steps=sum(member.steps for member in members),
                patients=len(set(task.scans.patients[scans])),
                auc=auc and round(auc, 4),
                log_loss=round(candidate.judged.loss, 4),
                log_loss_error=round(candidate.judged.error, 4),
                weight=round(sum(votes.get(member.folder, 0) for member in members), 4),
            )
        )
    verdict = Verdict(
        candidates=rows, votes=votes, skipped=dict(skipped), seconds=round(seconds, 1)
    )
    write_json(task.contest_folder / VERDICT, verdict, sealed=True)


def read_verdict(folder: Path) -> Verdict:
    return cast(Verdict, read_json(folder / VERDICT, {"votes": dict}, sealed=True))


def votes_of(run: Path, verdicts: Sequence[Verdict]) -> Votes:
    """The folds' ensembles as one. The view that makes the maps comes first.

    That is the one that leads in most folds, unless focal heads have a fair part in the result.
    """
    each = [[(_member(run, name), w) for name, w in v["votes"].items()] for v in verdicts]
    leads = Counter(view_of(votes[0][0].arch) for votes in each)
    votes = [(member, weight / len(each)) for own in each for member, weight in own]
    focal = [(member, weight) for member, weight in votes if member.family == "focal"]
    if sum(weight for _, weight in focal) >= _MAPPING_WEIGHT:
        leads = Counter(view_of(member.arch) for member, _ in focal)
    lead = leads.most_common(1)[0][0]
    return sorted(votes, key=lambda vote: (view_of(vote[0].arch) != lead, -vote[1]))


def best_of_each(run: Path, verdict: Verdict) -> list[Member]:
    """Each candidate's most trained network, the best candidate's first."""
    return [_member(run, row["networks"][0]) for row in verdict["candidates"]]


def _member(run: Path, folder: str) -> Member:
    return Member.load(run.joinpath(*(part for part in folder.split("/") if part != "..")))
