"""Searches the learning rate, size and dropout of the tagger in ewt_tagger.py, stopping weak trials early.

--data is a folder with the en_ewt-ud-*.conllu files of github.com/UniversalDependencies/UD_English-EWT.
A flag such as --hidden 256 fixes one of the three, and --search replaces its range or adds another option.
"""

import posixpath

import click
from ewt_tagger import task

from distseq import Choice, LogUniform, Uniform
from distseq.cli.flags import given
from distseq.cli.running import run_command
from distseq.cli.sweep import run_sweep, sweep_flags

SEARCH = {"learning_rate": LogUniform(3e-4, 1e-2), "hidden": Choice([128, 256, 384]), "dropout": Uniform(0.1, 0.5)}


@click.command(params=sweep_flags(task), help=__doc__)
@click.option("--data", required=True, metavar="DIR", help="The folder that holds the data files.")
def main(data: str, **values: object) -> None:
    files = {"train": "en_ewt-ud-train.conllu", "valid": "en_ewt-ud-dev.conllu"}
    run_sweep(task, task, given(values) | {name: posixpath.join(data, file) for name, file in files.items()}, SEARCH)


if __name__ == "__main__":
    run_command(main)
