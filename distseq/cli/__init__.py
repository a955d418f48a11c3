"""The `distseq` command. Torch is imported only once a command runs, so that help is instant."""

from distseq.cli.commands import cli
from distseq.cli.running import run_command


def main() -> None:
    run_command(cli, "distseq")
