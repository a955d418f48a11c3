"""Everything that a training run writes. Rank 0 alone keeps the journal."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

from distseq.errors import InputError
from distseq.storage import Location
from distseq.training.checkpoints import Checkpoint, Checkpoints
from distseq.training.lock import locked
from distseq.training.logs import METRICS, TIMINGS, Log
from distseq.training.tensorboard import MirroredLog


class Journal:
    """Opening it finds the checkpoint to resume from, and winds the logs back to it."""

    def __init__(self, run: Location, cleanup: ExitStack, *, keep: int, warn: Callable[[str], None]) -> None:
        # The driver has the run's lock, but the writer of a killed driver may outlive it by some seconds.
        cleanup.enter_context(locked(run / ".writer.lock", wait_seconds=120))
        self._checkpoints, self._keep = Checkpoints(run, warn), keep
        self._resume_point = self._checkpoints.latest()
        step = self._resume_point.progress.step if self._resume_point else 0
        self._checkpoints.remove_after(step)
        self._writer = cleanup.enter_context(ThreadPoolExecutor(1))
        if find_spec("tensorboardX"):  # it comes with Ray, which a lone process can do without
            mirrored = MirroredLog(run / METRICS, self._writer, resumed_at=step)
            cleanup.callback(mirrored.write_soon)  # a run that diverges ends with no checkpoint
            self.metrics: Log = mirrored
        else:
            self.metrics = Log(run / METRICS, resumed_at=step)
        self.timings = Log(run / TIMINGS, resumed_at=step)
        self._writing: Future[Any] | None = None

    def take_resume_point(self) -> Checkpoint | None:
        """Once, so that its bytes do not stay in memory for the whole run."""
        checkpoint, self._resume_point = self._resume_point, None
        return checkpoint

    def save(self, checkpoint: Checkpoint) -> None:
        """Returns at once, unless the checkpoint before is still being written."""
        self.settle()
        self._writing = self._writer.submit(self._write, checkpoint)

    def settle(self, *, wait: bool = True) -> None:
        """Raises if the last checkpoint could not be written."""
        if self._writing and (wait or self._writing.done()):
            self._writing.result()

    def _write(self, checkpoint: Checkpoint) -> None:
        try:
            self.metrics.sync()
            self.timings.sync()
            self._checkpoints.add(checkpoint, keep=self._keep)
        except OSError as error:
            step = checkpoint.progress.step
            raise InputError(
                f"cannot save step {step} in {self._checkpoints.folder}: {error}. Earlier checkpoints are whole"
            ) from None
