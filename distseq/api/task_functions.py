"""Finds the function behind a TASK argument, and calls it."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from distseq.data.columns import Columns
from distseq.errors import InputError, suggestion
from distseq.options import BUILT_IN_TASKS
from distseq.training.generators import borrowed_generators, seed_generators
from distseq.training.task import Task

TaskFunction = Callable[..., Task]
TaskSpec = str | os.PathLike[str] | TaskFunction


def find_task(task: TaskSpec) -> TaskFunction:
    """`task` is a function, the name of a built-in one, FILE.py (for its function `task`) or FILE.py:NAME."""
    if callable(task):
        return task
    if not isinstance(task, str | os.PathLike):
        raise InputError(f"task must be a function that takes the data and returns a Task, got {type(task).__name__}")
    function: TaskFunction | None
    if task in BUILT_IN_TASKS:
        function = getattr(import_module(f"distseq.tasks.{task}"), str(task))
    else:
        stem, is_file, name = str(task).rpartition(".py")
        if not is_file:
            raise InputError(f"unknown task {str(task)!r}; {suggestion(str(task), BUILT_IN_TASKS)} Or give a .py file")
        file, name = Path(f"{stem}.py").absolute(), name.removeprefix(":") or "task"
        if not file.is_file():
            raise InputError(f"{file} does not exist")
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))
        # The module keeps no name, so its classes reach the workers by value and the file need not exist there.
        function = runpy.run_path(str(file), run_name="distseq_task").get(name)
    if not callable(function):
        raise InputError(f"{task} must define a function `{name}(data)` that returns a distseq.Task")
    return function


def name_of(task: TaskSpec) -> str:
    return getattr(task, "__name__", "function") if callable(task) else str(task)


def build_task(function: TaskFunction, columns: Columns, options: dict[str, Any], *, seed: int | None) -> Task:
    """With a seed, it decides the initial weights."""
    with borrowed_generators():
        if seed is not None:
            seed_generators(seed)
        task = function(columns, **options)
    if not isinstance(task, Task):
        raise InputError(f"the task function must return a distseq.Task, got {type(task).__name__}")
    return task
