"""The processes that torchrun starts for one run. Without torchrun there is one, and no traffic."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from nas3d.errors import Nas3dError

ResultT = TypeVar("ResultT")
_PATIENCE = timedelta(hours=24)  # the others wait while the first prepares data or scores subnets


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def once(self, work: Callable[[], ResultT]) -> ResultT:
        """The first rank does `work`, and every rank gets its result or its error."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.leads:
            try:
                outcome[0] = work()
            except (Nas3dError, OSError) as error:
                outcome[1] = str(error)
        with _together():
            distributed.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise Nas3dError(outcome[1])
        return outcome[0]

    def add_up(
        self, weights: Sequence[Tensor], counts: list[float], device: torch.device
    ) -> list[float]:
        """Sum the gradients of `weights` over the ranks, in place, and return the sum of `counts`.

        A weight that no rank's subnet used keeps no gradient, so that its optimiser leaves it be.
        """
        if self.count == 1:
            return counts
        used = [weight.grad is not None for weight in weights]
        totals = torch.tensor([*counts, *used], dtype=torch.float32, device=device)
        with _together():
            distributed.all_reduce(totals)
            shared = [w for w, n in zip(weights, totals[len(counts) :].tolist(), strict=True) if n]
            parts = [torch.zeros_like(w) if w.grad is None else w.grad for w in shared]
            if parts:
                flat = torch.cat([part.flatten().to(device) for part in parts])
                distributed.all_reduce(flat)
                for weight, part in zip(
                    shared, flat.split([w.numel() for w in shared]), strict=True
                ):
                    weight.grad = part.view_as(weight).to(weight.device)
        return totals[: len(counts)].tolist()


@contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks()
        return
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # Imported later, by an optimiser, it would keep the group, whose threads can abort the exit.
    importlib.import_module("torch.distributed.nn")
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


@contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise Nas3dError("another rank has stopped; the same command resumes the run") from error
