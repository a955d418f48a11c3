"""The end of a sweep: the ranking, the best run, and the command that reproduces it."""

from __future__ import annotations

import inspect
import json
import os
import shlex
from dataclasses import InitVar, asdict, dataclass, field
from pathlib import Path
from typing import Any

from distseq.api.sweep_folder import BEST, RESULTS, TRIAL, Goal, SweepFolder, Trial, inside
from distseq.api.sweep_plan import Plan
from distseq.api.sweep_trials import shown, summary
from distseq.errors import TrainingError
from distseq.options import BUILT_IN_TASKS, Resources, RunOptions, options_of
from distseq.read_options import ReadOptions
from distseq.storage import Location
from distseq.training.run_folder import SETTINGS
from distseq.training.tensor_files import read_record


@dataclass
class SweepResult:
    """What results.json holds. It can stand in for the path of the best run."""

    best: str  # a copy of the winner's run
    monitor: str
    score: float
    options: dict[str, Any]  # the winner's searched options
    command: str | None  # None if the task or the data has no name that a shell could give
    complete: bool  # false if time ran out first
    trials: list[dict[str, Any]] = field(repr=False)  # best first
    uri_of_best: InitVar[str]  # with the credentials and query that `best` leaves out, so never shown or stored

    def __post_init__(self, uri_of_best: str) -> None:
        self._uri_of_best = uri_of_best

    def __fspath__(self) -> str:
        return self._uri_of_best

    def table(self) -> str:
        rows = [["rank", "trial", self.monitor, "status", "steps", "seconds", *self.options, ""]]
        for rank, trial in enumerate(self.trials, 1):
            score = "-" if trial["score"] is None else f"{trial['score']:.5g}"
            cells = [rank, trial["trial"], score, trial["status"], trial["step"], f"{trial['seconds']:.0f}"]
            rows.append([*map(shown, [*cells, *trial["options"].values()]), summary(trial["error"] or "")[:80]])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def conclude(plan: Plan, folder: SweepFolder, goal: Goal, run: str) -> SweepResult:
    """`run` is the folder as the caller spelled it."""
    ranked = goal.ranked(list(folder.trials.values()))
    if not ranked or ranked[0].status == "failed" or not (best := goal.best(ranked[0])):
        if ranked and all(trial.status == "failed" for trial in ranked):
            raise TrainingError(f"every trial failed. Trial {ranked[0].number}: {ranked[0].error}")
        raise TrainingError("no trial has been validated yet; the same command goes on with the sweep")
    winner, root = ranked[0], _without_secrets(run).rstrip("/")
    _publish(folder.run_of(winner.number), folder.root / BEST)
    result = SweepResult(
        uri_of_best=inside(run, BEST),
        best=f"{root}/{BEST}",
        monitor=goal.monitor,
        score=best["valid"][goal.monitor],
        options=winner.values,
        command=_command(plan, winner, f"{root}/rerun-{winner.number:03}"),
        complete=sum(trial.status != "unfinished" for trial in ranked) >= plan.trials,
        trials=[_entry(trial, goal, f"{root}/trials/{trial.number:03}") for trial in ranked],
    )
    (folder.root / RESULTS).write(f"{json.dumps(asdict(result), indent=1)}\n".encode())
    return result


def _entry(trial: Trial, goal: Goal, run: str) -> dict[str, Any]:
    best = goal.best(trial) or {"step": None, "valid": {}}
    return {
        "trial": trial.number,
        "status": trial.status,
        "score": best["valid"].get(goal.monitor),
        "options": trial.values,
        "valid": best["valid"],
        "best_step": best["step"],
        "step": trial.step,
        "validations": len(trial.validations),
        "seconds": trial.seconds,
        "run": run,
        "error": trial.error,
    }


def _publish(winner: Location, best: Location) -> None:
    """A copy, since object stores have no links. It is a run only once it has its run.json, which comes last."""
    if (best / SETTINGS).exists() and read_record(best / TRIAL) == read_record(winner / TRIAL):
        return
    (best / SETTINGS).delete()
    best.delete()
    _copy(winner, best)


def _copy(source: Location, target: Location) -> None:
    target.make_folder()
    for child in sorted(source.children(), key=lambda child: child.name == SETTINGS):
        if not child.info().is_file:
            _copy(child, target / child.name)
        elif not child.name.startswith("."):
            child.filesystem.copy_file(child.path, (target / child.name).path)


def _command(plan: Plan, trial: Trial, run: str) -> str | None:
    task, data = _task_argument(plan), {"--train": plan.train, "--valid": plan.valid}
    if task is None or plan.callbacks or not all(isinstance(path, str | os.PathLike) for path in data.values()):
        return None
    words = ["distseq", "train", task]
    for flag, path in data.items():
        words += [flag, _without_secrets(os.fspath(path))]
    words += ["--run", run]
    options = plan.options(trial.values) | ({} if trial.status == "finished" else {"max_steps": trial.step})
    known = options_of(RunOptions) | options_of(Resources) | options_of(ReadOptions) | options_of(plan.function)
    for name, value in options.items():
        flag = name.replace("_", "-")
        if name in ("quiet", "cache") or (not value and value != 0 and value == known[name].default):
            continue
        if isinstance(value, bool):
            words.append(f"--{'' if value else 'no-'}{flag}")
        elif value is None or isinstance(value, dict) or value in ((), []):
            return None
        else:
            words += [f"--{flag}", ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)]
    return shlex.join(words)


def _task_argument(plan: Plan) -> str | None:
    if not callable(plan.task):
        return os.fspath(plan.task)
    function = plan.task
    if not inspect.isfunction(function) or not function.__qualname__.isidentifier():
        return None
    if function.__module__ == f"distseq.tasks.{function.__name__}" and function.__name__ in BUILT_IN_TASKS:
        return function.__name__
    file = Path(inspect.unwrap(function).__code__.co_filename).absolute()
    if file.suffix != ".py" or not file.is_file():
        return None
    spelled = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
    return str(spelled) if function.__name__ == "task" else f"{spelled}:{function.__name__}"


def _without_secrets(path: str) -> str:
    return str(Location.of(path)) if "://" in path else path
