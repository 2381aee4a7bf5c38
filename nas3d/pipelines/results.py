"""What `search` and `adapt` return."""

from __future__ import annotations

from typing import Literal, TypedDict

from nas3d.artifacts.bundle import Latency

Metrics = dict[str, float]


class _Run(TypedDict):
    run: str
    steps: int


class SupernetResult(_Run):
    kind: Literal["supernet"]
    skipped_steps: int
    smallest: Metrics
    largest: Metrics
    unlearnt: list[str]
    """Which of them is no better than a constant, if any."""


class Verdict(TypedDict):
    """Three subnets' validation metrics, and whose weights are kept: "trained" or "start"."""

    before: dict[str, Metrics]
    after: dict[str, Metrics]
    kept: str


class ContinuedResult(_Run, Verdict):
    """Of a run that had a `start`."""

    kind: Literal["continued"]
    skipped_steps: int


class NetworkResult(_Run):
    """Of a Gumbel or random run. Its task adds its test results."""

    kind: Literal["network"]
    arch: dict[str, int | float | str]
    params: int
    macs: int
    latency: Latency
    validation: Metrics
    validated_on: str


SearchResult = SupernetResult | ContinuedResult | NetworkResult
