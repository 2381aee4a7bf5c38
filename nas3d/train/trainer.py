"""The training loop. A step depends only on the weights, the seed and its number."""

from __future__ import annotations

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.tensorboard import SummaryWriter

from nas3d.artifacts.progress import progress
from nas3d.artifacts.run import CHECKPOINT
from nas3d.errors import Nas3dError
from nas3d.export.tensors import load_groups, save_groups
from nas3d.tasks.task import Batch, Task, moved
from nas3d.train.config import Config
from nas3d.train.optimizer import Optimizer, optimizer_state, rate_factor, restore_optimizer
from nas3d.train.strategy import Strategy

CHECKPOINT_SECONDS = 30.0
STEPS_PER_VALIDATION = 1000
_LOGGED_STEPS = 1000
_ARCH_STREAM = 7
log = logging.getLogger("nas3d")


class Trainer:
    def __init__(
        self, strategy: Strategy, config: Config, device: torch.device, precision: str
    ) -> None:
        self.strategy, self.config, self.device = strategy, config, device
        self.space, self.task = strategy.space, strategy.task
        self.optimizer = Optimizer(self.space.supernet.to(device), config.weight_decay)
        self.autocast = torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16")
        self.done = 0
        self.skipped = 0

    def batches(self, steps: int) -> Iterator[list[Batch]]:
        """The batches of the steps still to do. On a GPU, spare cores make them by default."""
        workers = self.config.workers
        if workers is None:
            workers = min(16, (os.cpu_count() or 1) - 1) if self.device.type == "cuda" else 0
        loader = DataLoader(
            _Steps(self.task, self.strategy.halves),
            batch_size=None,
            sampler=range(self.done, steps),
            num_workers=workers,
            pin_memory=self.device.type == "cuda",
            worker_init_fn=_start_worker,
        )
        for batch in loader:
            if isinstance(batch, Exception):
                raise batch
            yield batch

    def step(self, batches: list[Batch], rate: float, done: float) -> dict[str, float]:
        """Learn from `batches` and return values to log; none if they have no labels."""
        values = {}
        if all(map(self.task.has_labels, batches)):
            rng = np.random.default_rng([self.config.seed, _ARCH_STREAM, self.done])
            torch.manual_seed(int(rng.integers(2**63)))
            batches = [moved(batch, self.device) for batch in batches]
            loss = float(self.strategy.backward(batches, rng, self.autocast, done))
            if not (np.isfinite(loss) and self.optimizer.step(rate)):
                raise Nas3dError(
                    f"the loss or its gradient is not finite at step {self.done + 1}, which was "
                    "not applied. The checkpoint before it is kept; try a lower learning_rate"
                )
            values = {"train/loss": loss, "train/learning_rate": rate} | self.strategy.update()
        self.done += 1
        self.skipped += not values
        return values

    def train(self, run: Path, steps: int, title: str) -> None:
        """Continue from the checkpoint in `run`, and leave one there however it ends."""
        if (run / CHECKPOINT).exists():
            self._restore(run / CHECKPOINT)
        if self.done < steps:
            self._loop(run, steps, title)
        if self.skipped == steps:
            raise Nas3dError(f"no batch had a valid label: check {', '.join(self.config.data)}")

    def _loop(self, run: Path, steps: int, title: str) -> None:
        saved_at = time.monotonic()
        with (
            _held_interrupt() as interrupted,
            closing(SummaryWriter(run / "tensorboard", purge_step=self.done + 1)) as board,
            progress(title, steps, self.done) as bar,
        ):
            try:
                for batches in self.batches(steps):
                    rate = self.config.learning_rate * rate_factor(self.done, steps)
                    values = self.step(batches, rate, self.done / steps)
                    if values and self.done % (1 + steps // _LOGGED_STEPS) == 0:
                        for name, value in values.items():
                            board.add_scalar(name, value, self.done)
                        bar.set_postfix_str(f"loss {values['train/loss']:.3f}", refresh=False)
                    bar.update()
                    if interrupted.is_set():
                        break
                    if self.done % STEPS_PER_VALIDATION == 0 or self.done == steps:
                        self._validate(board)
                    if time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
                        self._save(run / CHECKPOINT)
                        saved_at = time.monotonic()
            except Nas3dError:  # raised between updates only, so the state is whole
                self._save(run / CHECKPOINT)
                raise
            self._save(run / CHECKPOINT)
        if interrupted.is_set():
            log.warning("stopped after step %d of %d; the same command resumes", self.done, steps)
            raise KeyboardInterrupt

    def _validate(self, board: SummaryWriter) -> None:
        for name, arch in self.strategy.watched().items():
            for figure, value in self.task.validate(self.task.subnet(self.space, arch)).items():
                board.add_scalar(f"validation/{figure}/{name}", value, self.done)

    def _save(self, path: Path) -> None:
        groups = {
            "weights": self.space.supernet.state_dict(),
            "optimizer": optimizer_state(self.optimizer.parts),
            "strategy": self.strategy.state(),
            "count": {"steps": torch.tensor([self.done, self.skipped])},
        }
        save_groups(path, groups)

    def _restore(self, path: Path) -> None:
        groups = load_groups(path)
        self.space.supernet.load_state_dict(groups["weights"])
        restore_optimizer(self.optimizer.parts, groups.get("optimizer", {}))
        self.strategy.load_state(groups.get("strategy", {}))
        self.done, self.skipped = groups["count"]["steps"].tolist()


class _Steps(Dataset[list[Batch] | Exception]):
    def __init__(self, task: Task, halves: tuple[int | None, ...]) -> None:
        self.task, self.halves = task, halves

    def __getitem__(self, step: int) -> list[Batch] | Exception:
        try:
            return [self.task.training_batch(step, half) for half in self.halves]
        except Nas3dError as error:  # raised in a worker, it would arrive wrapped in a traceback
            return error


def _start_worker(_: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    cv2.setNumThreads(0)


@contextmanager
def _held_interrupt() -> Iterator[threading.Event]:
    """Ctrl-C sets the event instead of raising, so that a step is never left half applied."""
    event = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield event
        return
    previous = signal.signal(signal.SIGINT, lambda *_: event.set())
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, previous)
