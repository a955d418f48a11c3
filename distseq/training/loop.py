"""The training loop. `--workers 0` calls it directly, and Ray Train calls it on each worker."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from distseq.data.loader import Step
from distseq.errors import TrainingError
from distseq.training.checkpoints import Checkpoint, Progress
from distseq.training.evaluation import evaluate_shares, evaluation_budget
from distseq.training.job import Job, Worker
from distseq.training.journal import Journal
from distseq.training.learner import Learner, Outcome
from distseq.training.runner import Runner
from distseq.training.schedules import Horizon

MAX_SKIPPED_IN_A_ROW = 5


def train_loop(job: Job, worker: Worker) -> tuple[str, Progress]:
    """Trains from the run's last checkpoint, and returns why and where it stopped."""
    with ExitStack() as cleanup:
        keep, is_writer = job.options.keep_checkpoints, worker.group.rank == 0
        journal = Journal(job.run, cleanup, keep=keep, warn=worker.warn) if is_writer else None
        loop = Loop(job, worker, journal, cleanup)
        loop.restore(worker.group.broadcast(journal.take_resume_point() if journal else None))
        return loop.run(), loop.progress


class Loop:
    """Every rank runs this in step, and takes every decision from numbers that all ranks share."""

    def __init__(self, job: Job, worker: Worker, journal: Journal | None, cleanup: ExitStack) -> None:
        self.job, self.options, self.worker, self.group, self.journal = job, job.options, worker, worker.group, journal
        task, budget = job.task, job.options.batch_tokens
        self.runner = Runner(
            task, worker.device, precision=job.options.precision, micro_batch_tokens=job.micro_batch_tokens
        )
        self.loader = task.loader(job.train, self.group, batch_tokens=budget, seed=job.options.seed)
        self.valid = job.valid and task.loader(
            job.valid, self.group, batch_tokens=evaluation_budget(self.runner, budget)
        )
        self.horizon = Horizon(job.options.epochs, self.loader.steps_per_epoch)
        self.learner = Learner(self.runner, self.group, job.options, self.horizon, cleanup)
        self.progress = Progress()
        self.stop_reason: str | None = None
        self._saved_step, self._saved_at, self._seconds_loading = 0, time.monotonic(), 0.0
        self._ticked = time.perf_counter()
        task.network.train()

    def restore(self, checkpoint: Checkpoint | None) -> None:
        if checkpoint:
            self.progress = checkpoint.progress
            self.learner.restore(checkpoint.tree("model"), checkpoint.tree("training"), self.progress.step)
            self._saved_step = self.progress.step

    def run(self) -> str:
        self._tell(
            "start",
            step=self.progress.step,
            steps=self.horizon.steps,
            workers=self.group.size,
            device=self.worker.device.type,
        )
        steps = self.steps()
        while not (reason := self.job.finished(self.progress) or self.stop_reason):
            self._tick()
            self.advance(next(steps))
        self._save_and_wait()
        return reason

    def steps(self) -> Iterator[Step]:
        while True:
            for step in self.loader.epoch(*self.progress.position):
                self._seconds_loading += time.perf_counter() - self._ticked
                yield step

    def advance(self, step: Step) -> None:
        """One step, and whatever falls due after it."""
        progress, options = self.progress, self.options
        number, epoch = progress.step + 1, progress.position.epoch + 1
        learning_rate = float(self.learner.optimizer.param_groups[0]["lr"])
        is_overdue = time.monotonic() - self._saved_at > 60 * options.checkpoint_minutes
        outcome = self.learner.learn(step, number, (self.worker.link.stop_requested(), is_overdue))
        if outcome.failure:
            outcome.failure.add_note(f"At step {number}, on {self._listed(step.share.rows.tolist())}.")
            outcome.failure.add_note(f"The same command with --replay {number} --pdb runs this step under a debugger.")
            self._save_and_wait()  # so that it replays at once
            raise outcome.failure
        stop, save = outcome.requests
        self.stop_reason = "request" if stop else None
        self._count_skips(number, outcome)
        progress.step, progress.position = number, step.next
        progress.epoch_tokens += step.tokens

        record = {"step": number, "epoch": epoch, "loss": outcome.loss, "tokens": step.tokens}
        self._tell("step", **record)
        record |= {"learning_rate": learning_rate, "gradient_norm": outcome.gradient_norm}
        if outcome.bad_rows:
            self._record(record | {"loss": None, "skipped_rows": outcome.bad_rows})
        elif _is_due(number, options.log_every):
            self._record(record)

        validate = step.ends_epoch or _is_due(number, options.validate_every)
        progress.epoch_seconds += self._tick()
        if validate:
            speed = self._close_epoch(epoch) if step.ends_epoch else {}
            self._record(speed | {"after_step": number, "valid": self._validate()})
        if validate or save or _is_due(number, options.checkpoint_every):
            self._tick()
            self._save()
            progress.epoch_seconds += self._tick()

    def _validate(self) -> dict[str, float]:
        if not self.valid:
            return {}
        network, progress = self.job.task.network, self.progress
        modes = {module: module.training for module in network.modules()}
        if self.group.size > 1 and (buffers := dict(network.named_buffers())):  # score the model that rank 0 saves
            for name, value in self.group.broadcast({name: buffer.cpu() for name, buffer in buffers.items()}).items():
                buffers[name].copy_(value)
        scores = evaluate_shares(self.runner, self.valid.sweep(), self.group)
        for module, training in modes.items():
            module.training = training
        score = scores[self.job.monitor]
        self.learner.validated(score)
        progress.validations_since_best += 1
        if math.isfinite(score) and (progress.best_score is None or self.job.beats(score, progress.best_score)):
            progress.best_step, progress.best_score, progress.validations_since_best = progress.step, score, 0
        return scores

    def _count_skips(self, number: int, outcome: Outcome) -> None:
        self.progress.skipped_in_a_row = self.progress.skipped_in_a_row + 1 if outcome.bad_rows else 0
        if outcome.bad_rows and self.journal:
            rows = self._listed(outcome.bad_rows)
            self.worker.warn(f"skipped step {number}: the loss or its gradient is not finite on {rows}")
        if self.progress.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise TrainingError(
                f"the loss or its gradient was not finite for {MAX_SKIPPED_IN_A_ROW} steps in a row, up to step "
                f"{number}. Try a lower learning rate, or the same command with --replay {number} --pdb"
            )

    def _close_epoch(self, epoch: int) -> dict[str, Any]:
        progress = self.progress
        spent = self.group.gather({"loading": self._seconds_loading, "waiting": self.learner.seconds_waiting})
        if self.journal:
            self.journal.timings.add(
                {"epoch": epoch, "after_step": progress.step, "seconds": progress.epoch_seconds, "ranks": spent}
            )
        speed = round(progress.epoch_tokens / progress.epoch_seconds, 1)
        progress.epoch_tokens, progress.epoch_seconds = 0, 0.0
        self._seconds_loading = self.learner.seconds_waiting = 0.0
        return {"epoch": epoch, "tokens_per_second": speed}

    def _record(self, record: dict[str, Any]) -> None:
        verdicts = []
        if self.journal:
            self.journal.settle(wait=False)
            self.journal.metrics.add(record)
            self._tell("record", record=record)
            verdicts = [callback(record, self.job.task.model) is True for callback in self.job.callbacks]
        if len(self.job.callbacks) > 0 and self.group.broadcast(any(verdicts)):
            self.stop_reason = "callback"

    def _save(self) -> None:
        if self._saved_step != self.progress.step:
            state = self.learner.state()
            if self.journal:
                weights = self.job.task.network.state_dict()
                self.journal.save(Checkpoint.take(self.progress, model=weights, training=state))
            self._saved_step, self._saved_at = self.progress.step, time.monotonic()

    def _save_and_wait(self) -> None:
        self._save()
        if self.journal:
            self.journal.settle()
        self.group.barrier()

    def _tell(self, kind: str, **details: Any) -> None:
        if self.journal:
            self.worker.link.send({"kind": kind, **details})

    def _listed(self, rows: list[int], most: int = 5) -> str:
        named = "; ".join(self.job.places(sorted(rows)[:most]))
        return f"{named} and {len(rows) - most} more rows" if len(rows) > most else named

    def _tick(self) -> float:
        """Seconds since the call before."""
        before, self._ticked = self._ticked, time.perf_counter()
        return self._ticked - before


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
