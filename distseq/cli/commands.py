"""The commands. Each is a thin call of the Python function of the same name."""

from collections.abc import Callable
from typing import Any

import click

import distseq
from distseq.cli.flags import config_flag, flags_of, given
from distseq.cli.running import print_json
from distseq.cli.training import TaskCommands, train_command
from distseq.options import Resources
from distseq.read_options import ReadOptions

MODEL_FLAGS = [
    click.Option(["--checkpoint"], default="best", show_default=True, help="best, last, or a step."),
    click.Option(["--task"], metavar="FILE.py", help="The task's file, for a model with classes of your own."),
]


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(distseq.__version__)
def cli() -> None:
    """Padding-free training on variable-length and nested sequences, in one process or on a Ray cluster."""


def command(arguments: str, *flags: click.Parameter) -> Callable[[Callable[..., None]], click.Command]:
    return cli.command(params=[*(click.Argument([name]) for name in arguments.split()), *flags])


def _sweep_command(task: Any, function: Any) -> click.Command:
    from distseq.cli.sweep import sweep_command

    return sweep_command(task, function)


cli.add_command(TaskCommands("train", train_command, "Train a model, or resume a run."))
cli.add_command(TaskCommands("sweep", _sweep_command, "Search for the best options with Ray Tune, or resume a search."))


@command("run data", *MODEL_FLAGS, config_flag(), *flags_of(Resources, ReadOptions))
def evaluate(**values: Any) -> None:
    """Print a run's loss and metrics on DATA, as JSON."""
    print_json(distseq.evaluate(**given(values)))


@command("run data", *MODEL_FLAGS, config_flag(), *flags_of(Resources, ReadOptions))
@click.option("--output", required=True, metavar="PATH", help="The file to write; its extension picks the format.")
@click.option("--next-token", is_flag=True, help="For a language model: only the token or event that follows each row.")
def predict(**values: Any) -> None:
    """Write DATA's columns and a run's prediction for each row."""
    print_json({"rows": distseq.predict(**given(values))})


@command("run", *MODEL_FLAGS)
@click.option("--output", required=True, metavar="DIR", help="The folder to write.")
@click.option("--program/--no-program", default=True, show_default=True, help="Add a torch.export program.")
def export(**values: Any) -> None:
    """Write a self-contained model, and a program that runs in plain PyTorch."""
    print_json(distseq.export(**given(values)))


@command("run", *MODEL_FLAGS)
@click.option("--prompt", default="", help="The text to go on from.")
@click.option("--length", default=50, show_default=True, help="How many tokens to add.")
@click.option("--temperature", default=1.0, show_default=True, help="0 always takes the likeliest token.")
@click.option("--top-k", type=int, help="Draw from only so many of the likeliest tokens. Unset: from all.")
@click.option("--seed", default=0, show_default=True, help="Decides the draws.")
def generate(**values: Any) -> None:
    """Print text from a language model."""
    click.echo(distseq.generate(**given(values)))


@command("run", *MODEL_FLAGS, config_flag(), *flags_of(ReadOptions))
@click.option("--output", metavar="PATH", help="The HTML file to write. Unset: report.html in RUN.")
@click.option("--data", metavar="PATH", help="Where to look for the worst rows. Unset: the run's validation data.")
def report(**values: Any) -> None:
    """Write one self-contained HTML page about a run or a sweep."""
    print_json({"output": distseq.report(**given(values))})


@command("data", config_flag(), *flags_of(ReadOptions))
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of text.")
def inspect(as_json: bool, **values: Any) -> None:
    """Show DATA's columns, lengths, labels and problems."""
    from distseq.data.inspection import format_inspection

    found = distseq.inspect(**given(values))
    print_json(found) if as_json else click.echo(format_inspection(found))
