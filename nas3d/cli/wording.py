"""Phrases that several commands' summaries share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nas3d.metric_names import TITLES

if TYPE_CHECKING:
    from nas3d.artifacts.bundle import Latency, TargetRecord


def main_metrics(metrics: Mapping[str, float]) -> str:
    names = [
        name for name in ("bad2", "epe", "thin", "auc", "balanced_accuracy") if name in metrics
    ]
    return ", ".join(f"{TITLES[name]} {metrics[name]:.2f}" for name in names)


def estimate(title: str, value: float | None, interval: Sequence[float] | None) -> str:
    spread = "  (95% interval {:.3f} to {:.3f})".format(*interval) if interval else ""
    return f"  {title:17} " + ("undefined" if value is None else f"{value:.3f}{spread}")


def estimates(metrics: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    return [estimate(TITLES[name], metrics[name], metrics[f"{name}_ci"]) for name in names]


def target(where: TargetRecord) -> str:
    threads = f"{where['threads']} thread{'s' * (where['threads'] > 1)}"
    return f"{where['device']}, {where['backend']}, {where['precision']}, {threads}"


def latency(timed: Latency) -> str:
    return (
        f"{'Latency' if timed['measured'] else 'Predicted latency'} at "
        f"{'x'.join(map(str, timed['size']))}: median {timed['median_ms']:.1f} ms, "
        f"95th percentile {timed['p95_ms']:.1f} ms ({target(timed)})"
    )


def synthetic(result: Mapping[str, object]) -> list[str]:
    return ["Made from synthetic phantoms, not from patients."] if result.get("synthetic") else []
