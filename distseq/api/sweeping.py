"""Starts or resumes a sweep."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from distseq.api.control import Control
from distseq.api.engines import open_engine
from distseq.api.sweep_folder import Goal, SweepFolder
from distseq.api.sweep_plan import Plan
from distseq.api.sweep_results import SweepResult, conclude
from distseq.api.sweep_space import Choice, Domain, Grid, LogUniform, Uniform
from distseq.api.sweep_trials import Trials
from distseq.api.task_functions import TaskSpec
from distseq.cluster.discovery import check_outlives_job, has_cluster
from distseq.options import Resources, RunOptions
from distseq.storage import Location
from distseq.training.engine import Engine
from distseq.training.job import Callback
from distseq.training.lock import locked
from distseq.training.progress import Display
from distseq.training.run_folder import SETTINGS, check_same

__all__ = ["Choice", "Grid", "LogUniform", "SweepResult", "Uniform", "sweep"]


def sweep(
    task: TaskSpec,
    *,
    search: Mapping[str, Domain],
    train: Any,
    valid: Any,
    run: str | os.PathLike[str],
    callbacks: Sequence[Callback] = (),
    **options: Any,
) -> SweepResult:
    """Trains `task` with many values of the options in `search`, or resumes the sweep in the folder `run`.

    `options` are those of `train` and the fields of SweepOptions. `workers` is for each trial (unset: 1), and 0 runs
    the trials one after another in this process. `max_minutes` is for the whole sweep.
    """
    plan = Plan.of(task, search, options, train=train, valid=valid, callbacks=callbacks)
    control = Control(Display(quiet=True), RunOptions(max_minutes=options.get("max_minutes")).max_minutes)
    root, resources = Location.of(run), _for_each_trial(plan)
    check_outlives_job(root, "--run")
    with open_engine(resources, root) as engine, locked(root / ".lock"):
        folder = SweepFolder(root)
        engine.share(root, engine.cache)
        trials = Trials(plan, folder, _begin(plan, folder, engine), engine, control)
        if trials.waiting():
            engine.start()
            with control.catching_signals():
                _run(trials, engine)
        if control.signal:
            trials.display.say("stopped and saved; the same command resumes")
        control.exit_if_signalled()
        result = conclude(plan, folder, trials.goal, os.fspath(run))
    trials.display.say(f"\n{result.table()}\n\nbest run: {result.best}")
    if result.command:
        trials.display.say(f"to reproduce it: {result.command}")
    if not result.complete:
        trials.display.warn("time ran out before the last trial; the same command goes on with the sweep")
    return result


def _for_each_trial(plan: Plan) -> Resources:
    resources = plan.arguments(plan.space.draw(1, plan.seed)).resources
    if resources.workers == 0:
        return resources
    from distseq.cluster.capacity import local_cores

    workers = resources.workers or 1
    assert isinstance(workers, int)
    at_once = workers * min(plan.trials, plan.settings.concurrent_trials or plan.trials)
    share = 1 if has_cluster() else max(local_cores() // at_once, 1)
    return replace(resources, workers=workers, cpus_per_worker=resources.cpus_per_worker or share)


def _begin(plan: Plan, folder: SweepFolder, engine: Engine) -> Goal:
    """Checks and encodes the data, and makes sure that the folder holds this sweep or none."""
    probe = plan.probe(folder.run_of(1), engine)
    folder.adopt(plan.identity(probe))
    for trial in folder.with_work():  # one trial is enough to notice that the task's code has changed
        if ((run := folder.run_of(trial.number)) / SETTINGS).exists():
            check_same(run, plan.set_up(trial.values, run, engine).settings["identity"])
            break
    return Goal(probe.job.monitor, probe.job.higher_is_better)


def _run(trials: Trials, engine: Any) -> None:
    if engine.resources.workers == 0:
        return trials.run_here()
    from distseq.cluster.tune import run_trials  # only now, because workers=0 must not import Ray

    run_trials(trials, engine.request, trials.plan.settings.concurrent_trials, trials.display.warn)
