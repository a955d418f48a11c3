"""What the page says about one run."""

from __future__ import annotations

import warnings
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from distseq.api.model import Model, load
from distseq.api.task_functions import TaskSpec
from distseq.errors import InputError
from distseq.options import Resources
from distseq.reporting.charts import Chart, line_chart
from distseq.reporting.curves import Curve, History
from distseq.reporting.graph import Part, model_parts
from distseq.reporting.timings import Timings, read_timings
from distseq.reporting.validation_data import open_validation_data
from distseq.reporting.worst_rows import WorstRows, find_worst_rows
from distseq.storage import Location
from distseq.training.checkpoints import MANIFEST, Checkpoint, Checkpoints, Progress
from distseq.training.description import outline
from distseq.training.engine import Engine
from distseq.training.generators import borrowed_generators
from distseq.training.logs import METRICS, TIMINGS
from distseq.training.run_folder import read_settings
from distseq.training.tensor_files import Damaged, read_record


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the caller said about the rows to score."""

    run: str
    data: Any
    reading: dict[str, Any]
    task: TaskSpec | None
    checkpoint: str | int


@dataclass(frozen=True, kw_only=True)
class RunView:
    task: str
    status: str
    history: History
    progress: Progress
    speed: float | None  # tokens a second
    learning: list[Chart]
    throughput: Chart | None
    timings: Timings | None
    parts: list[Part]
    worst: WorstRows | None
    why_no_worst: str
    settings: dict[str, dict[str, Any]]  # by heading


def view_run(folder: Location, request: Request) -> RunView:
    settings, progress = read_settings(folder), _progress(folder)
    history = History(folder / METRICS, progress.best_step)
    speeds = history.training["tokens_per_second"]
    if progress.epoch_seconds and progress.epoch_tokens:  # of an epoch that has not ended
        speeds.extend([(progress.step, progress.epoch_tokens / progress.epoch_seconds)])
    model, worst, why_no_worst = _score(folder, request)
    identity = settings.get("identity", {})  # an export has none
    return RunView(
        task=settings["task"],
        status=_status(settings, progress, history),
        history=history,
        progress=progress,
        speed=float(speeds.values.mean()) if len(speeds) else None,
        learning=_learning_charts(history),
        throughput=line_chart("tokens a second, for each epoch", [("", "first", speeds)], from_zero=True),
        timings=read_timings(folder / TIMINGS),
        parts=model_parts(identity.get("module") or (outline(model.task.network) if model else {})),
        worst=worst,
        why_no_worst=why_no_worst,
        settings={
            "Run": settings["options"] | {"monitor": identity.get("option", settings["options"])["monitor"]},
            "Task": settings["task_options"],
            "Objective": identity.get("task", {}),
            "Optimiser": identity.get("optimizer setting", {}),
            "Data": settings.get("data", {}) | settings["reading"]["options"],
            "Versions": settings["versions"],
        },
    )


def _progress(folder: Location) -> Progress:
    """From the newest manifest, without reading the weights beside it."""
    checkpoints = Checkpoints(folder, warnings.warn)
    for step in reversed(checkpoints.steps()):
        with suppress(Damaged):
            return Checkpoint(read_record(checkpoints.path(step) / MANIFEST), {}).progress
    return Progress()


def _status(settings: dict[str, Any], progress: Progress, history: History) -> str:
    options, epochs = settings["options"], progress.position.epoch
    if settings.get("exported"):
        return f"An export of step {progress.step:,}, which holds no logs."
    if epochs >= options["epochs"]:
        return f"Finished {epochs:,} epoch{'s' * (epochs != 1)} in {progress.step:,} steps."
    where = f"step {max(progress.step, history.last_step):,}, with {epochs:,} of {options['epochs']:,} epochs done"
    if progress.step >= (options["max_steps"] or float("inf")):
        return f"Stopped by max_steps at {where}."
    if progress.validations_since_best >= (options["patience"] or float("inf")):
        return f"Stopped by patience at {where}."
    saved = f"Its last checkpoint is of step {progress.step:,}." if progress.step else "It has no checkpoint yet."
    return f"Still running, or stopped early, at {where}. {saved}"


def _learning_charts(history: History) -> list[Chart]:
    training, valid = history.training, history.valid
    losses = [("training", "first", training["loss"]), ("validation", "second", valid.get("loss", Curve()))]
    charts = [
        line_chart("loss", losses),
        *(line_chart(f"validation {name}", [("", "second", valid[name])]) for name in valid if name != "loss"),
        line_chart("learning rate", [("", "first", training["learning_rate"])], from_zero=True),
        line_chart("gradient norm, before clipping", [("", "first", training["gradient_norm"])]),
    ]
    return [chart for chart in charts if chart]


def _score(folder: Location, request: Request) -> tuple[Model | None, WorstRows | None, str]:
    """A fault in what the caller gave is raised. Whatever else is missing becomes a note on the page."""
    try:
        model = load(request.run, task=request.task, checkpoint=request.checkpoint)
    except InputError as missing:
        if (request.task is not None or request.checkpoint != "best") and Checkpoints(folder, warnings.warn).steps():
            raise
        if request.data is not None:
            warnings.warn(f"the report has no worst rows: {missing}", stacklevel=1)
        return None, None, f"{missing}."
    with closing(Engine(Resources(workers=0))) as engine, borrowed_generators():
        if request.data is not None:
            return model, find_worst_rows(model, model.open(request.data, request.reading, engine)), ""
        try:
            return model, find_worst_rows(model, open_validation_data(model, request.run, engine)), ""
        except InputError as missing:
            return model, None, str(missing)
