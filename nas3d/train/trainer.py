"""The training loop. A step depends only on the weights, the seed and its number.

A step averages the gradients of its shards, which are dealt among the ranks. So any number of
ranks gives the same step.
"""

from __future__ import annotations

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.tensorboard import SummaryWriter

from nas3d.artifacts.progress import progress
from nas3d.artifacts.run import CHECKPOINT, Plan
from nas3d.artifacts.tensors import load_groups, save_groups
from nas3d.errors import Nas3dError
from nas3d.train.config import Config
from nas3d.train.optimizer import Optimizer, optimizer_state, restore_optimizer
from nas3d.train.ranks import Ranks
from nas3d.train.schedule import Moment, moment
from nas3d.train.strategy import Strategy
from nas3d.train.task import Batch, Task, moved

CHECKPOINT_SECONDS = 30.0
STEPS_PER_VALIDATION = 1000
_SAVING_SHARE = 0.05  # of the time, at most: a large network is saved less often
_LOGGED_STEPS = 1000
_ARCH_STREAM = 7
_GOLDEN = 0.618
Shards = list[tuple[int, list[Batch]]]  # each one's number in the run, and its batches
log = logging.getLogger("nas3d")


class Diverged(Nas3dError):
    pass


class Trainer:
    def __init__(
        self,
        strategy: Strategy,
        config: Config,
        device: torch.device,
        plan: Plan,
        ranks: Ranks = Ranks(),
    ) -> None:
        self.strategy, self.config, self.device, self.ranks = strategy, config, device, ranks
        self.space, self.task, self.shards = strategy.space, strategy.task, plan["shards"]
        self.optimizer = Optimizer(self.space.supernet.to(device), config)
        self.autocast = torch.autocast(
            device.type, torch.bfloat16, plan["precision"] == "bf16", cache_enabled=False
        )
        self.done = 0
        self.skipped = 0
        self.metrics: dict[str, dict[str, float]] = {}
        """Of the strategy's watched subnets, when they were last validated."""
        self._interrupted, self._stopping = threading.Event(), False

    def batches(self, steps: int) -> Iterator[Shards]:
        """This rank's part of the steps still to do. On a GPU, spare cores make it by default."""
        workers, on_gpu = self.config.workers, self.device.type == "cuda"
        if workers is None:
            cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            workers = min(16, max(0, cores - 1)) if on_gpu else 0
        loader = DataLoader(
            _Steps(self.task, self.strategy.halves, self.shards, self.ranks),
            batch_size=None,
            sampler=range(self.done, steps),
            num_workers=workers,
            pin_memory=on_gpu,
            worker_init_fn=_start_worker,
        )
        for shards in loader:
            if isinstance(shards, Exception):
                raise shards
            yield shards

    def step(self, shards: Shards, now: Moment) -> dict[str, float]:
        """Learn from `shards` and return values to log; none if they have no labels."""
        if now.starts_phase:
            self.optimizer.reset()
            self.strategy.begin(now.phase)
        losses = []
        for number, batches in shards:
            if all(map(self.task.has_labels, batches)):
                rng = np.random.default_rng([self.config.seed, _ARCH_STREAM, number])
                torch.manual_seed(int(rng.integers(2**63)))
                batches = [moved(batch, self.device) for batch in batches]
                losses.append(self.strategy.backward(batches, rng, self.autocast, now))
        learnt = [*self.optimizer.weights, *self.strategy.learnt()]
        counts = [float(sum(losses)), len(losses), self._interrupted.is_set()]
        loss, used, stops = self.ranks.add_up(learnt, counts, self.device)
        self._stopping, values = stops > 0, {}
        if used:
            for weight in learnt if used > 1 else ():
                weight.grad = None if weight.grad is None else weight.grad.div_(used)
            rate = self.config.learning_rate * now.rate
            if not (np.isfinite(loss) and self.optimizer.step(rate)):
                raise Diverged(
                    f"the loss or its gradient is not finite at step {self.done + 1}, which was "
                    "not applied. The checkpoint before it is kept; try a lower learning_rate"
                )
            values = {"train/loss": loss / used, "train/learning_rate": rate}
            values |= {"train/phase": now.number + 1} | self.strategy.update()
        self.done += 1
        self.skipped += not values
        return values

    def time_steps(self, seconds: float) -> float:
        """The seconds that a step takes, from about so many `seconds` of steps at no rate."""
        ends = [time.monotonic()]
        for shards in self.batches(500):
            place = int(_GOLDEN * self.done % 1 * 1000)  # every phase comes up, as it will
            now = moment(place, 1000, self.config.phases, self.config.decay)
            self.step(shards, Moment(1.0, now.number, now.phase, rate=0.0))
            ends.append(time.monotonic())
            if len(ends) > 3 and ends[-1] - ends[1] > seconds:
                break
        settled = ends[max(1, len(ends) // 4) :]  # the first steps also set up kernels
        return (settled[-1] - settled[0]) / (len(settled) - 1)

    def train(self, run: Path, steps: int, title: str) -> None:
        """Continue from the checkpoint in `run`, and leave one there however it ends."""
        if self.ranks.once((run / CHECKPOINT).exists):
            self._restore(run / CHECKPOINT)
        if self.done < steps:
            self._loop(run, steps, title)
        if self.skipped == steps:
            raise Nas3dError(f"no batch had a valid label: check {', '.join(self.config.data)}")

    def _loop(self, run: Path, steps: int, title: str) -> None:
        save_at, leads = time.monotonic() + CHECKPOINT_SECONDS, self.ranks.leads
        with ExitStack() as stack:
            stack.enter_context(_held_interrupt(self._interrupted))
            bar = stack.enter_context(progress(title, steps, self.done))
            if leads:
                writer = SummaryWriter(run / "tensorboard", purge_step=self.done + 1)
                board = stack.enter_context(closing(writer))
            try:
                for shards in self.batches(steps):
                    now = moment(self.done, steps, self.config.phases, self.config.decay)
                    if now.starts_phase:
                        log.info("\nphase %d of %d", now.number + 1, len(self.config.phases))
                    values = self.step(shards, now)
                    if leads and values and self.done % (1 + steps // _LOGGED_STEPS) == 0:
                        for name, value in values.items():
                            board.add_scalar(name, value, self.done)
                        bar.set_postfix_str(f"loss {values['train/loss']:.3f}", refresh=False)
                    bar.update()
                    if self._stopping:
                        break
                    if leads and (self.done % STEPS_PER_VALIDATION == 0 or self.done == steps):
                        self._validate(board)
                    if (start := time.monotonic()) >= save_at:
                        self._save(run / CHECKPOINT)
                        pause = (time.monotonic() - start) / _SAVING_SHARE
                        save_at = start + (CHECKPOINT_SECONDS and max(CHECKPOINT_SECONDS, pause))
            except Nas3dError:  # raised between updates only, so the state is whole
                self._save(run / CHECKPOINT)
                raise
            self._save(run / CHECKPOINT)
        if self._stopping or (self._interrupted.is_set() and self.ranks.count == 1):
            log.warning("stopped after step %d of %d; the same command resumes", self.done, steps)
            raise KeyboardInterrupt

    def _validate(self, board: SummaryWriter) -> None:
        for name, arch in self.strategy.watched().items():
            self.metrics[name] = self.task.validate(self.task.subnet(self.space, arch))
            for metric, value in self.metrics[name].items():
                board.add_scalar(f"validation/{metric}/{name}", value, self.done)

    def _save(self, path: Path) -> None:
        groups = {
            "weights": self.space.supernet.state_dict(),
            "optimizer": optimizer_state(self.optimizer.parts),
            "strategy": self.strategy.state(),
            "count": {"steps": torch.tensor([self.done, self.skipped])},
        }
        if self.ranks.leads:
            save_groups(path, groups)

    def _restore(self, path: Path) -> None:
        groups = load_groups(path)
        self.space.supernet.load_state_dict(groups["weights"])
        restore_optimizer(self.optimizer.parts, groups.get("optimizer", {}))
        self.strategy.load_state(groups.get("strategy", {}))
        self.done, self.skipped = groups["count"]["steps"].tolist()


class _Steps(Dataset[Shards | Exception]):
    def __init__(
        self, task: Task, halves: tuple[int | None, ...], shards: int, ranks: Ranks
    ) -> None:
        self.task, self.halves, self.shards, self.ranks = task, halves, shards, ranks

    def __getitem__(self, step: int) -> Shards | Exception:
        numbers = range(step * self.shards, (step + 1) * self.shards)
        try:
            return [
                (number, [self.task.training_batch(number, half) for half in self.halves])
                for number in numbers[self.ranks.rank :: self.ranks.count]
            ]
        except Nas3dError as error:  # raised in a worker, it would arrive wrapped in a traceback
            return error


def _start_worker(_: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    cv2.setNumThreads(0)


@contextmanager
def _held_interrupt(event: threading.Event) -> Iterator[None]:
    """Ctrl-C sets `event` instead of raising, so that a step is never left half applied."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, lambda *_: event.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
