"""What the page says about a sweep."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from distseq.api.model import load
from distseq.api.sweep_folder import PLAN, RESULTS, TRIALS, Goal, SweepFolder, Trial, inside
from distseq.api.sweep_trials import shown
from distseq.api.task_functions import TaskSpec
from distseq.errors import InputError
from distseq.reporting.charts import BOTTOM, LEFT, RIGHT, TOP, Axis, Chart, Dot, Series, line_chart
from distseq.reporting.curves import Curve, is_number
from distseq.storage import Location
from distseq.training.run_folder import SETTINGS
from distseq.training.tensor_files import read_record

MOST_CURVES = 50
_STYLES = {"best": "second", "finished": "first", "stopped": "faint", "unfinished": "third"}

Scored = list[tuple[Trial, Any]]


@dataclass(frozen=True, kw_only=True)
class SweepView:
    goal: Goal
    monitor: str  # differs from the goal's if it is unknown which way this one improves
    search: dict[str, str]
    ranking: Scored
    winner: Trial | None
    curves: Chart | None
    by_option: list[Chart]


def view_sweep(root: Location, run: str, task: TaskSpec | None) -> SweepView:
    """From each trial.json, since results.json is missing or stale while a sweep runs."""
    plan, folder = read_record(root / PLAN), SweepFolder(root)
    monitor = plan["option"]["monitor"]
    goal = _goal(monitor, folder, run, task)
    ranking = [
        (trial, best["valid"][goal.monitor] if (best := goal.best(trial)) else None)
        for trial in goal.ranked(list(folder.trials.values()))
    ]
    scored = [(trial, score) for trial, score in ranking if is_number(score) and trial.status != "failed"]
    curves = [
        (
            "other trials" * (place == 1) if place else f"trial {trial.number}",
            "faint" if place else "second",
            Curve((one["step"], one["valid"].get(goal.monitor)) for one in trial.validations),
        )
        for place, (trial, _) in enumerate(scored[:MOST_CURVES])
    ]
    return SweepView(
        goal=goal,
        monitor=monitor,
        search=plan["search"],
        ranking=ranking,
        winner=next((trial for trial, _ in scored if (folder.run_of(trial.number) / SETTINGS).exists()), None),
        curves=line_chart(f"validation {goal.monitor}", reversed(curves)),
        by_option=[_against(name, domain, goal, scored) for name, domain in plan["search"].items() if scored],
    )


def run_of(run: str, trial: Trial) -> str:
    return inside(run, f"{TRIALS}/{trial.number:03}")


def _goal(monitor: str, folder: SweepFolder, run: str, task: TaskSpec | None) -> Goal:
    """Only the metric knows which way is better. An earlier ranking shows it too, and needs no code."""
    if monitor == "loss":
        return Goal("loss", False)
    with suppress(OSError, ValueError, LookupError, TypeError):
        ranked = json.loads((folder.root / RESULTS).read())["trials"]
        scores = [trial["score"] for trial in ranked if trial["status"] != "failed" and is_number(trial["score"])]
        if scores[0] != scores[-1]:
            return Goal(monitor, scores[0] > scores[-1])
    for trial in folder.with_work()[:1]:
        with suppress(InputError):
            metrics = load(run_of(run, trial), task=task).task.metrics or {}
            return Goal(monitor, bool(metrics[monitor].higher_is_better))
    return Goal("loss", False)


def _against(option: str, domain: str, goal: Goal, scored: Scored) -> Chart:
    values = [trial.values[option] for trial, _ in scored]
    if domain.startswith(("Uniform", "LogUniform")) and all(map(is_number, values)):
        is_whole = all(isinstance(value, int) for value in values)
        x, places = Axis.over(values, (LEFT, RIGHT), log=domain.startswith("Log"), whole=is_whole), values
    else:
        ordered = sorted(values, key=lambda value: (0, value, "") if is_number(value) else (1, 0, shown(value)))
        names = list(dict.fromkeys(map(shown, ordered)))
        x, places = Axis.of_names(names, (LEFT, RIGHT)), [names.index(shown(value)) for value in values]
    y = Axis.over((score for _, score in scored), (BOTTOM, TOP))
    dots: dict[str, list[Dot]] = {}
    for rank, ((trial, score), value, place) in enumerate(zip(scored, values, places, strict=True)):
        tip = f"trial {trial.number}: {option} {shown(value)}, {goal.monitor} {score:.5g}"
        dots.setdefault(trial.status if rank else "best", []).append(Dot(x.at(place), y.at(score), tip))
    series = [Series(name, _STYLES.get(name, "third"), dots=dots[name]) for name in reversed(dots)]
    return Chart(f"{goal.monitor} against {option}", option, x, y, series)
