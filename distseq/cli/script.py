"""Turns a task into a script with the flags of `distseq train`, for a laptop or `ray job submit`."""

from __future__ import annotations

import posixpath
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import click

import distseq
from distseq.api.task_functions import TaskSpec, find_task
from distseq.cli.flags import given
from distseq.cli.running import print_json, run_command
from distseq.cli.training import DATA_FLAGS, REPLAY_FLAGS, run_training, training_flags
from distseq.options import Resources, options_of
from distseq.read_options import ReadOptions


def main(
    task: TaskSpec,
    data: Mapping[str, str] | Callable[[str], Mapping[str, Any]] | None = None,
    *,
    score: Callable[[str, Any], Mapping[str, float]] | None = None,
    **defaults: Any,
) -> None:
    """Parses the command line and trains. `defaults` are options that flags override.

    With `data` the script takes --data DIR in place of --train and --valid. It maps train, valid and test to file
    names in DIR, or is a function from DIR to those data sets. The test set is scored once the run has finished,
    by `score(run, test)` if that is given.
    """

    def run(**values: Any) -> None:
        options = defaults | given(values)
        if data is not None:
            folder = options.pop("data")
            options |= data(folder) if callable(data) else {k: posixpath.join(folder, name) for k, name in data.items()}
        test = options.pop("test", None)
        result = run_training(task, options)
        if test is not None and result.get("stopped_by") in ("epochs", "patience", "stop_at"):
            names = options.keys() & (options_of(Resources) | options_of(ReadOptions))
            shared: dict[str, Any] = {name: options[name] for name in names} | {"workers": 0}
            scorer: Callable[..., Mapping[str, float]] = score or partial(distseq.evaluate, task=task, **shared)
            result["test"] = scorer(options["run"], test)
        print_json(result)

    folder_flag = click.Option(["--data"], required=True, metavar="DIR", help="The folder that holds the data files.")
    flags = [*(DATA_FLAGS if data is None else [folder_flag]), *training_flags(find_task(task)), *REPLAY_FLAGS]
    run_command(click.Command(None, params=flags, callback=run, help=sys.modules["__main__"].__doc__))
