"""A run: the folder that `search` fills and `extract` reads."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, TypedDict

from nas3d.artifacts.files import read_json, settle, write_json
from nas3d.artifacts.seen import Seen
from nas3d.errors import Nas3dError

RECORD = "run.json"
CHECKPOINT = "checkpoint.safetensors"
WEIGHTS = "supernet.safetensors"
SAMPLES = "samples.safetensors"
SCORES = "scores.json"
VERDICT = "verdict.json"
RESULT = "result.json"
COHORT = "cohort"
COSTS = "costs.json"
SEARCH = "search"
RETRAINED = "retrained-"
NETWORK = "network.safetensors"
BUNDLE = "bundle"
REPORT = "report.html"
PREDICTIONS = "test_predictions.csv"
FILES = (
    CHECKPOINT,
    WEIGHTS,
    SCORES,
    SAMPLES,
    VERDICT,
    COHORT,
    COSTS,
    "sizes.json",
    "cache",
    SEARCH,
    BUNDLE,
    REPORT,
    PREDICTIONS,
    RESULT,
    RECORD,
)


class Plan(TypedDict):
    """What a config came to."""

    precision: str
    shards: int
    options: dict[str, object]
    """Those of the task's that had to be lightened."""
    steps: int
    scored_subnets: int


class Score(TypedDict):
    """A network, and its validation metrics."""

    arch: dict[str, int | float | str]
    figures: dict[str, float]


@dataclass(frozen=True)
class Record:
    """What is fixed when a run starts."""

    config: dict[str, Any]
    """Every key that decides the result, but not `data`: `seen` identifies that."""
    space: dict[str, str]
    """Its `name` and `fingerprint`."""
    plan: Plan
    seen: Seen

    def save(self, run: Path) -> None:
        write_json(run / RECORD, asdict(self), sealed=True)

    @classmethod
    def load(cls, run: Path) -> Record:
        settle(run)
        if not (run / RECORD).is_file():
            raise Nas3dError(f"{run} is not a run: it has no {RECORD}")
        names = [field.name for field in fields(cls)]
        content = read_json(run / RECORD, dict.fromkeys(names, dict), sealed=True)
        return cls(*(content[name] for name in names))


def read_scores(run: Path) -> list[Score]:
    """The subnets validated so far."""
    path = run / SCORES
    return read_json(path, {"subnets": list}, sealed=True)["subnets"] if path.exists() else []


def write_scores(run: Path, subnets: list[Score]) -> None:
    write_json(run / SCORES, {"subnets": subnets}, indent=None, sealed=True)
