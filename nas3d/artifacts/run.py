"""A run: the folder that `search` fills and `extract` reads."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from nas3d.artifacts.files import read_json, settle, write_json
from nas3d.errors import Nas3dError

SHIPPED_RUN = Path(__file__).parent.parent / "pretrained" / "stereo"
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
    SEARCH,
    BUNDLE,
    RESULT,
    RECORD,
)


@dataclass(frozen=True)
class Record:
    """What is fixed when a run starts."""

    config: dict[str, Any]
    """Every key that decides the result, but not `data`: `seen` identifies that."""
    space: dict[str, str]
    """Its `name` and `fingerprint`."""
    plan: dict[str, Any]
    """What the config came to: `steps`, `shards`, `scored_subnets`, `precision`, `options`."""
    seen: dict[str, Any]
    """A `salt`, and the salted `hashes` of the cases that train or validate."""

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


def read_scores(run: Path) -> list[dict[str, Any]]:
    """The subnets validated so far: each one's `arch` and `figures`."""
    path = run / SCORES
    return read_json(path, {"subnets": list}, sealed=True)["subnets"] if path.exists() else []


def write_scores(run: Path, subnets: list[dict[str, Any]]) -> None:
    write_json(run / SCORES, {"subnets": subnets}, indent=None, sealed=True)
