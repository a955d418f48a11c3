"""Takes a run apart in one process: one step of it, or its batches for a loop of the user's own."""

from __future__ import annotations

import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from distseq.api.control import Control
from distseq.api.engines import open_engine
from distseq.api.setup import Arguments, set_up
from distseq.api.task_functions import TaskSpec
from distseq.data.loader import RowLoader, Step
from distseq.data.streams import StreamLoader
from distseq.errors import InputError
from distseq.group import Group
from distseq.storage import Location
from distseq.training.checkpoints import Checkpoints
from distseq.training.engine import Engine
from distseq.training.generators import borrowed_generators
from distseq.training.job import Worker
from distseq.training.learner import Learner
from distseq.training.loop import Loop
from distseq.training.progress import Display
from distseq.training.run_folder import check_same, read_settings
from distseq.training.task import Task


@dataclass(frozen=True)
class Replay:
    """A step that is about to run, with the model as it was then."""

    step: int
    rows: list[int]  # places in the training data, from 0, in the order of the batch
    places: list[str]  # the file and line of each
    task: Task
    _learner: Learner
    _batch: Step

    @property
    def inputs(self) -> Any:
        return self.task.inputs_of(self._batch.share, self._learner.runner.device)

    @property
    def targets(self) -> Any:
        return self.task.targets_of(self._batch.share, self._learner.runner.device)

    def run(self) -> float | None:
        """The step's loss, with its dropout masks. Gradients are left on the model, and no weight changes."""
        with borrowed_generators():
            outcome, _ = self._learner.differentiate(self._batch, self.step)
        if outcome.failure:
            raise outcome.failure
        return outcome.loss


def replay(
    task: TaskSpec, *, step: int, train: Any, run: str | os.PathLike[str], valid: Any = None, **options: Any
) -> Replay:
    """With the arguments of `train`: trains from the last checkpoint before `step` up to it, and writes nothing."""
    if step < 1:
        raise InputError(f"steps count from 1, got {step}")
    arguments, folder = Arguments.of(task, options | {"workers": 0}), Location.of(run)
    engine, display = Engine(arguments.resources), Display(quiet=arguments.resources.quiet)
    epochs = read_settings(folder)["options"]["epochs"]
    setup = set_up(replace(arguments, for_run={"epochs": epochs} | arguments.for_run), train, valid, folder, engine)
    check_same(folder, setup.settings["identity"])

    def wind(worker: Worker) -> Replay:
        loop = Loop(setup.job, worker, journal=None, cleanup=ExitStack())  # a lone rank opens nothing
        loop.restore(Checkpoints(folder, worker.warn).latest(before=step))
        display.say(f"replaying from step {loop.progress.step + 1} to step {step}")
        steps = loop.steps()
        while loop.progress.position.epoch < setup.job.options.epochs:
            batch = next(steps)
            if loop.progress.step + 1 == step:
                rows = batch.share.rows.tolist()
                return Replay(step, rows, setup.job.places(rows), setup.job.task, loop.learner, batch)
            loop.advance(batch)
        raise InputError(f"the run ends at step {loop.progress.step}, before step {step}")

    return engine.launch(wind, Control(display))


def prepare(task: TaskSpec, *, train: Any, **options: Any) -> tuple[Task, RowLoader | StreamLoader]:
    """The task and the loader that `train` would use. Under torch.distributed, the loader gives this rank's share."""
    arguments, here = Arguments.of(task, options | {"workers": 0}), Location.of(".")
    with open_engine(arguments.resources, here) as engine:
        job = set_up(arguments, train, None, here, engine).job
    return job.task, job.task.loader(
        job.train, Group.current(), batch_tokens=job.options.batch_tokens, seed=job.options.seed
    )
