"""Starts or resumes a run."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from distseq.api.control import Control
from distseq.api.engines import open_engine
from distseq.api.setup import Arguments, set_up
from distseq.api.task_functions import TaskSpec
from distseq.cluster.discovery import check_outlives_job
from distseq.storage import Location
from distseq.training.checkpoints import Checkpoints
from distseq.training.job import Callback
from distseq.training.lock import locked
from distseq.training.logs import METRICS, read_log
from distseq.training.loop import train_loop
from distseq.training.progress import Display
from distseq.training.run_folder import check_same, write_settings


@dataclass(frozen=True)
class Result:
    """A finished run. It can stand in for the run's path."""

    run: str
    step: int
    stopped_by: str  # epochs, max_steps, max_minutes, stop_at, patience or callback
    best_step: int | None
    valid: dict[str, float]  # at the best step
    history: list[dict[str, Any]] = field(repr=False)  # the records of metrics.jsonl

    def __fspath__(self) -> str:
        return self.run


def train(
    task: TaskSpec,
    *,
    train: Any,
    run: str | os.PathLike[str],
    valid: Any = None,
    callbacks: Sequence[Callback] = (),
    **options: Any,
) -> Result:
    """Trains `task` into the folder `run`, or resumes the run that is there.

    `options` are the task function's own keywords and the fields of RunOptions, Resources and ReadOptions.
    """
    arguments, folder = Arguments.of(task, options), Location.of(run)
    check_outlives_job(folder, "--run")
    with open_engine(arguments.resources, folder) as engine, ExitStack() as cleanup:
        engine.share(folder, engine.cache)
        setup = set_up(arguments, train, valid, folder, engine, callbacks)
        job = setup.job
        cleanup.enter_context(locked(folder / ".lock"))  # only now, so that bad input leaves no folder behind
        check_same(folder, setup.settings["identity"])
        control = Control(
            Display(quiet=arguments.resources.quiet, max_steps=job.options.max_steps), job.options.max_minutes
        )
        checkpoints = Checkpoints(folder, control.display.warn)
        progress = checkpoints.progress()
        if reason := job.finished(progress):
            control.display.say(f"{folder} is already at step {progress.step}, where {reason} ends it")
        else:
            write_settings(job, answers=setup.answers, **setup.settings)
            engine.start()
            with control.catching_signals():
                reason, progress = engine.launch(partial(train_loop, job), control)
            if control.signal:
                control.display.say(f"stopped and saved at step {progress.step}; the same command resumes")
    control.exit_if_signalled()
    history = read_log(folder / METRICS)
    scores = [record["valid"] for record in history if "valid" in record and record["after_step"] == progress.best_step]
    stopped_by = "max_minutes" if reason == "request" else reason
    return Result(os.fspath(run), progress.step, stopped_by, progress.best_step, scores[0] if scores else {}, history)
