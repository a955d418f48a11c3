"""`distseq train TASK`, whose flags include the task's own."""

from __future__ import annotations

import inspect
import pdb
import traceback
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import click

import distseq
from distseq.cli.flags import config_flag, flags_of, given
from distseq.cli.running import print_json
from distseq.errors import InputError
from distseq.options import BUILT_IN_TASKS, Resources, RunOptions
from distseq.read_options import ReadOptions

DATA_FLAGS = [
    click.Option(["--train"], required=True, metavar="PATH", help="Training data: a file, folder, glob or URI."),
    click.Option(["--valid"], metavar="PATH", help="Validation data."),
]
RUN_FLAG = click.Option(["--run"], required=True, metavar="DIR", help="The run's folder. The same command resumes it.")
REPLAY_FLAGS = [
    click.Option(["--replay"], type=int, metavar="STEP", help="Do not train: list this step's rows and run it here."),
    click.Option(
        ["--pdb"], is_flag=True, help="With --replay: debug at the exception, or else at the model's forward."
    ),
]


def training_flags(*task: Callable[..., Any]) -> list[click.Parameter]:
    return [RUN_FLAG, config_flag(), *flags_of(*task, RunOptions, Resources, ReadOptions)]


class TaskCommands(click.Group):
    """A group whose subcommands are the tasks. `make(task, function)` builds the command for one."""

    def __init__(self, name: str, make: Callable[[Any, Any], click.Command], help: str) -> None:
        super().__init__(name, help=help, subcommand_metavar="TASK [OPTIONS]", options_metavar="")
        self.make = make

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        from distseq.api.task_functions import find_task

        function = find_task(cmd_name)
        command = self.make(cmd_name if cmd_name in BUILT_IN_TASKS else function, function)
        command.help = inspect.getdoc(function)
        return command

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_paragraph()
        formatter.write_text(
            f"TASK is {', '.join(BUILT_IN_TASKS)}, or your own FILE.py. Add --help after it for its options."
        )
        self.make(None, lambda: None).format_options(ctx, formatter)


def train_command(task: Any, function: Callable[..., Any]) -> click.Command:
    flags = [*DATA_FLAGS, *training_flags(function), *REPLAY_FLAGS]
    return click.Command("train", params=flags, callback=lambda **values: print_json(run_training(task, given(values))))


def run_training(task: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Trains, or replays a step, and returns what to print."""
    step, debug = options.pop("replay", None), options.pop("pdb", False)
    if step is None:
        if debug:
            raise InputError("--pdb needs --replay STEP")
        return {name: value for name, value in asdict(distseq.train(task, **options)).items() if name != "history"}
    replay = distseq.replay(task, step=step, **options)
    click.echo(f"step {step} holds {len(replay.rows)} rows:\n  " + "\n  ".join(replay.places), err=True)
    return {"step": step, "loss": _debugged(replay) if debug else replay.run(), "rows": replay.rows}


def _debugged(replay: Any) -> Any:
    try:
        replay.run()
    except Exception as error:
        traceback.print_exception(error)
        pdb.post_mortem(error.__traceback__)
        raise SystemExit(1) from None
    forward = replay.task.model.forward
    replay.task.model.forward = lambda *inputs: pdb.runcall(forward, *inputs)
    return replay.run()
