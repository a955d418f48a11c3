"""Runs a command: data on stdout, short messages on stderr, and an honest exit status."""

import sys
import traceback
import warnings
from typing import Any

import click

from distseq.errors import InputError, TrainingError
from distseq.startup import defer_full_collections
from distseq.strict_json import to_json


def run_command(command: click.Command, name: str | None = None) -> None:
    defer_full_collections()
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        command.main(prog_name=name, standalone_mode=False, max_content_width=120)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)
    except (InputError, TrainingError) as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        if not _is_ours(error):
            raise
        sys.exit(f"error: {error}")


def _is_ours(error: OSError) -> bool:
    """A full disk or a refused path is no bug, but in the user's own code its traceback still helps."""
    modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
    return not {"__main__", "distseq_task"} & modules


def print_json(value: dict[str, Any]) -> None:
    click.echo(to_json(value))
