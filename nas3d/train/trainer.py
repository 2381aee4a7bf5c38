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

from nas3d.artifacts.run import CHECKPOINT
from nas3d.errors import Nas3dError
from nas3d.space import Space
from nas3d.tasks.task import Batch, Samples, Task, moved
from nas3d.train.config import Config
from nas3d.train.elastic import Sandwich
from nas3d.train.optimizer import Optimizer, rate_factor
from nas3d.train.progress import progress
from nas3d.train.storage import load_tensors, save_tensors

CHECKPOINT_SECONDS = 30.0
STEPS_PER_VALIDATION = 1000
_ARCH_STREAM = 7
log = logging.getLogger("nas3d")


class Trainer:
    def __init__(
        self, space: Space, task: Task, config: Config, device: torch.device, precision: str
    ) -> None:
        self.space, self.task, self.config, self.device = space, task, config, device
        space.supernet.to(device)
        self.strategy = Sandwich(space, task, config)
        self.optimizer = Optimizer(space.supernet, config.weight_decay)
        self.autocast = torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16")
        self.done = 0
        self.skipped = 0

    def batches(self, steps: int) -> Iterator[Batch]:
        """The batches of the steps still to do. On a GPU, spare cores make them by default."""
        workers = self.config.workers
        if workers is None:
            workers = min(16, (os.cpu_count() or 1) - 1) if self.device.type == "cuda" else 0
        loader = DataLoader(
            _Steps(self.task),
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

    def step(self, batch: Batch, rate: float) -> float | None:
        """Learn from `batch` and return the loss, or None if the batch has no labels."""
        loss = None
        if self.task.has_labels(batch):
            rng = np.random.default_rng([self.config.seed, _ARCH_STREAM, self.done])
            torch.manual_seed(int(rng.integers(2**63)))
            loss = float(self.strategy.backward(moved(batch, self.device), rng, self.autocast))
            if not (np.isfinite(loss) and self.optimizer.step(rate)):
                raise Nas3dError(
                    f"the loss or its gradient is not finite at step {self.done + 1}, which was "
                    "not applied. The checkpoint before it is kept; try a lower learning_rate"
                )
        self.done += 1
        self.skipped += loss is None
        return loss

    def train(self, run: Path, steps: int, samples: Samples) -> None:
        """Continue from the run's checkpoint, and leave one there however it ends."""
        if (run / CHECKPOINT).exists():
            self._restore(run / CHECKPOINT)
        if self.done == steps:
            return
        saved_at = time.monotonic()
        with (
            _held_interrupt() as interrupted,
            closing(SummaryWriter(run / "tensorboard", purge_step=self.done + 1)) as board,
            progress("training", steps, self.done) as bar,
        ):
            try:
                for batch in self.batches(steps):
                    rate = self.config.learning_rate * rate_factor(self.done, steps)
                    if (loss := self.step(batch, rate)) is not None:
                        board.add_scalar("train/loss", loss, self.done)
                        board.add_scalar("train/learning_rate", rate, self.done)
                        bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
                    bar.update()
                    if interrupted.is_set():
                        break
                    if self.done % STEPS_PER_VALIDATION == 0 or self.done == steps:
                        self._validate(samples, board)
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

    def _validate(self, samples: Samples, board: SummaryWriter) -> None:
        for name, arch in (
            ("smallest", self.strategy.smallest),
            ("largest", self.strategy.largest),
        ):
            figures = self.task.validate(self.task.subnet(self.space, arch, samples), samples)
            for figure, value in figures.items():
                board.add_scalar(f"validation/{figure}/{name}", value, self.done)

    def _save(self, path: Path) -> None:
        parts = {"weights": self.space.supernet.state_dict(), "optimizer": self.optimizer.state()}
        tensors = {
            f"{part}/{name}": t for part, state in parts.items() for name, t in state.items()
        }
        save_tensors(path, tensors | {"count/steps": torch.tensor([self.done, self.skipped])})

    def _restore(self, path: Path) -> None:
        parts: dict[str, dict[str, torch.Tensor]] = {"optimizer": {}}
        for key, tensor in load_tensors(path).items():
            part, _, name = key.partition("/")
            parts.setdefault(part, {})[name] = tensor
        self.space.supernet.load_state_dict(parts["weights"])
        self.optimizer.load_state(parts["optimizer"])
        self.done, self.skipped = parts["count"]["steps"].tolist()


class _Steps(Dataset[Batch | Exception]):
    def __init__(self, task: Task) -> None:
        self.task = task

    def __getitem__(self, step: int) -> Batch | Exception:
        try:
            return self.task.training_batch(step)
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
