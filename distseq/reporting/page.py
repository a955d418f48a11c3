"""Writes the report."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

import jinja2

from distseq.api.sweep_folder import PLAN
from distseq.api.task_functions import TaskSpec
from distseq.errors import InputError
from distseq.options import sort_options
from distseq.read_options import ReadOptions
from distseq.reporting import charts
from distseq.reporting.runs import Request, view_run
from distseq.reporting.sweeps import run_of, view_sweep
from distseq.storage import Location

REPORT = "report.html"


def report(
    run: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str] | None = None,
    data: Any = None,
    task: TaskSpec | None = None,
    checkpoint: str | int = "best",
    **options: Any,
) -> str:
    """Writes one self-contained HTML page about a run or a sweep, finished or not, and returns its path.

    `output` is report.html in the folder unless given. The worst rows are sought in `data`, read with the fields of
    ReadOptions in `options`, or else in the run's validation data. `task` and `checkpoint` are as for `load`.
    """
    [reading] = sort_options(options, ReadOptions)
    if reading and data is None:
        raise InputError(f"{next(iter(reading))} says how to read --data, which was not given")
    folder = Location.of(run)
    file = folder / REPORT if output is None else Location.of(output)
    if file.exists() and not (file.info().is_file and file.name.lower().endswith((".html", ".htm"))):
        raise InputError(f"{file} exists and is not an HTML file; choose another --output")
    request = Request(run=os.fspath(run), data=data, reading=reading, task=task, checkpoint=checkpoint)
    sweep = view_sweep(folder, request.run, task) if (folder / PLAN).exists() else None
    if sweep and sweep.winner:
        request = replace(request, run=run_of(request.run, sweep.winner))
    view = view_run(Location.of(request.run), request) if not sweep or sweep.winner else None
    page = _templates().get_template("page.html").render(name=folder.name, sweep=sweep, run=view)
    file.write(page.encode(errors="replace"))
    return str(file)


def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("distseq.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["plot"] = charts
    environment.filters |= {"exact": _exact, "shown": _shown, "duration": _duration}
    return environment


def _exact(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_exact, value)) or "none"
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def _shown(value: Any) -> str:
    return f"{value:,}" if type(value) is int else f"{value:.5g}" if isinstance(value, float) else _exact(value)


def _duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{seconds / size:,.{1 if seconds >= 10 else 2}f} {unit}"
