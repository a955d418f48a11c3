"""Hands out a sweep's trials, records what they report, and stops those that fall behind. No Ray here."""

from __future__ import annotations

import json
import math
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from distseq.api.control import Control
from distseq.api.sweep_folder import Goal, SweepFolder, Trial
from distseq.api.sweep_plan import Plan
from distseq.api.sweep_space import SweepOptions, Values
from distseq.cluster.failures import Failure, caught
from distseq.errors import TrainingError
from distseq.strict_json import to_json
from distseq.training.checkpoints import Progress
from distseq.training.engine import Engine
from distseq.training.job import Event, Job, Worker
from distseq.training.loop import train_loop
from distseq.training.progress import Display
from distseq.training.run_folder import check_same, write_settings


class Trials:
    """The queue of trials that still have to run, interrupted ones first."""

    def __init__(self, plan: Plan, folder: SweepFolder, goal: Goal, engine: Engine, control: Control) -> None:
        self.plan, self.folder, self.goal, self.engine, self.control = plan, folder, goal, engine, control
        self.display = Display(quiet=engine.resources.quiet)
        known = folder.trials
        self.queue = deque(
            number
            for number in range(1, plan.trials + 1)
            if number not in known or known[number].status == "unfinished"
        )
        self.losses: Counter[int] = Counter()
        self._began, self._ended = time.monotonic(), 0

    def waiting(self) -> int:
        return 0 if self.control.stop_requested() else len(self.queue)

    def start(self) -> Attempt | None:
        """The next trial that can be built."""
        self.control.send({"kind": "start"})
        while self.waiting():
            number = self.queue.popleft()
            trial = self.folder.trials.get(number) or Trial(number, self._choose(number))
            self.folder.save(trial)
            job = caught("building the task", self._job, trial)
            if not isinstance(job, Failure):
                return Attempt(self, trial, job)
            self.end(trial, "failed", job.error)
        return None

    def run_here(self) -> None:
        while attempt := self.start():
            attempt.finish(caught("training", self.engine.launch, attempt.function, attempt))

    def end(self, trial: Trial, status: str, error: Exception | None = None) -> None:
        trial.status = status
        trial.error = None if error is None else "\n".join([str(error), *getattr(error, "__notes__", [])])
        self.folder.save(trial)
        if error:
            self.display.warn(f"trial {trial.number} failed: {summary(str(error))}")
        self._ended += status != "unfinished"
        done = sum(trial.status != "unfinished" for trial in self.folder.trials.values())
        tally = f"{done} of {max(self.plan.trials, len(self.folder.trials))} trials done"
        if self._ended and done < self.plan.trials and not self.control.stop_requested():
            minutes = (time.monotonic() - self._began) / self._ended * (self.plan.trials - done) / 60
            tally += f", about {math.ceil(minutes)} min left"
        self.display.say(f"trial {trial.number} {status} at step {trial.step}; {tally}")

    def falls_behind(self, trial: Trial) -> bool:
        reached = len(trial.validations)
        rivals = [
            self.goal.merit(other.validations[reached - 1])
            for other in self.folder.trials.values()
            if other is not trial and len(other.validations) >= reached
        ]
        return falls_behind(self.goal.merit(trial.validations[-1]), rivals, reached, self.plan.settings)

    def _choose(self, number: int) -> Values:
        space, trials = self.plan.space, self.folder.trials.values()
        if self.plan.settings.searcher == "random":
            return space.draw(number, self.plan.seed, [trial.values for trial in trials])
        return space.suggest(number, self.plan.seed, [(trial.values, self._final_merit(trial)) for trial in trials])

    def _final_merit(self, trial: Trial) -> float | None:
        if trial.status == "unfinished":
            return None
        return self.goal.merit(best) if trial.status != "failed" and (best := self.goal.best(trial)) else -math.inf

    def _job(self, trial: Trial) -> Job:
        setup = self.plan.set_up(trial.values, self.folder.run_of(trial.number), self.engine)
        check_same(setup.job.run, setup.settings["identity"])
        write_settings(setup.job, answers=setup.answers, **setup.settings)
        return setup.job


class Attempt:
    """A trial while it runs: the function for its workers, and the driver's end of their link."""

    def __init__(self, trials: Trials, trial: Trial, job: Job) -> None:
        self._trials, self._trial, self._max_steps = trials, trial, job.options.max_steps
        self._display = _TrialDisplay(trial.number, quiet=trials.engine.resources.quiet, max_steps=self._max_steps)
        self._display.say(", ".join(f"{name} {shown(value)}" for name, value in trial.values.items()))
        if trial.stop_step:  # it was killed between the verdict and its end
            job = replace(job, options=replace(job.options, max_steps=trial.stop_step))
        self.function: Callable[[Worker], Any] = partial(_train_trial, job)
        self._began, self._is_behind = time.monotonic(), False

    def send(self, event: Event) -> None:
        self._display.show(event)
        trial = self._trial
        if event["kind"] == "step":
            trial.step = event["step"]
        elif event["kind"] == "record" and "valid" in (record := event["record"]):
            earlier = [validation for validation in trial.validations if validation["step"] < record["after_step"]]
            trial.validations = [
                *earlier,
                {"step": record["after_step"], "valid": json.loads(to_json(record["valid"]))},
            ]
            self._is_behind = self._trials.falls_behind(trial)
            trial.stop_step = record["after_step"] if self._is_behind else trial.stop_step
            self._trials.folder.save(trial)

    def stop_requested(self) -> bool:
        return self._is_behind or self._trials.control.stop_requested()

    def finish(self, outcome: tuple[str, Progress] | Failure) -> None:
        trials, trial = self._trials, self._close()
        if isinstance(outcome, Failure):
            return trials.end(trial, "failed", outcome.error)
        reason, trial.step = outcome[0], outcome[1].step
        was_cut_short = reason in ("request", "callback", "max_steps") and trial.step != self._max_steps
        if was_cut_short and trial.step != trial.stop_step and trials.control.stop_requested():
            trials.end(trial, "unfinished")
        elif trials.goal.best(trial) is None:
            trials.end(trial, "failed", TrainingError(f"it ended without a finite validation {trials.goal.monitor}"))
        else:
            trials.end(trial, "stopped" if was_cut_short and trial.step == trial.stop_step else "finished")

    def lose(self, why: str) -> None:
        """A worker died. The trial goes back to the head of the queue."""
        trials, trial = self._trials, self._close()
        trials.folder.rewind(trial)
        trials.losses[trial.number] += 1
        if trials.losses[trial.number] > trials.engine.resources.max_restarts:
            return trials.end(trial, "failed", TrainingError(f"its workers kept dying. The last time: {why}"))
        self._display.warn("a worker was lost; going on from the last checkpoint")
        trials.queue.appendleft(trial.number)

    def _close(self) -> Trial:
        self._display.close()
        self._trial.seconds = round(self._trial.seconds + time.monotonic() - self._began, 1)
        return self._trial


def falls_behind(merit: float, rivals: list[float], validations: int, options: SweepOptions) -> bool:
    """ASHA's rule. It needs only the recorded scores, so a resumed sweep has no scheduler to restore."""
    rung = options.asha_grace
    while rung < validations:
        rung *= options.asha_factor
    if not options.asha or rung != validations:
        return False
    finite = [rival for rival in rivals if math.isfinite(rival)]
    return merit == -math.inf or (bool(finite) and merit < float(np.quantile(finite, 1 - 1 / options.asha_factor)))


def _train_trial(job: Job, worker: Worker) -> tuple[str, Progress]:
    def obey(record: dict[str, Any], _: Any) -> bool:
        """Stops at the validation itself, where the loop alone would take one more step."""
        return "valid" in record and worker.link.stop_requested()

    return train_loop(replace(job, callbacks=[*job.callbacks, obey]), worker)


class _TrialDisplay(Display):
    def __init__(self, number: int, **settings: Any) -> None:
        super().__init__(**settings)
        self._prefix = f"trial {number}: "

    def say(self, text: str) -> None:
        super().say(self._prefix + text)

    def warn(self, text: str) -> None:
        super().warn(self._prefix + text)


def shown(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else printable(str(value))


def summary(error: str) -> str:
    """One line: for a traceback, the exception."""
    lines = error.splitlines() or [""]
    frames = [place for place, line in enumerate(lines) if line.startswith("  File ")]
    unindented = (line for line in lines[max(frames, default=0) :] if not line.startswith(" "))
    return printable(next(unindented, lines[0]))


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)
