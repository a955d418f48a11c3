"""`distseq sweep TASK`: the flags of `distseq train`, and a search space."""

from __future__ import annotations

import copy
import csv
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import click

import distseq
from distseq.api.sweep_space import Choice, Domain, Grid, LogUniform, SweepOptions, Uniform, searchable
from distseq.cli.flags import flags_of, given
from distseq.cli.running import print_json
from distseq.cli.training import DATA_FLAGS, training_flags
from distseq.errors import InputError, suggestion

_KINDS: dict[str, Any] = {"grid": Grid, "choice": Choice, "uniform": Uniform, "loguniform": LogUniform}
_FORMS = "NAME=grid:A,B,... or NAME=choice:A,B,... or NAME=uniform:LOW,HIGH or NAME=loguniform:LOW,HIGH"
_SEARCH_FLAG = click.Option(
    ["--search"], multiple=True, metavar="NAME=KIND:VALUES", help=f"An option to search; repeat for more. {_FORMS}."
)
_HELP_IN_A_SWEEP = {
    "run": "The sweep's folder. The same command resumes it.",
    "valid": "Validation data, on which the trials are compared.",
    "workers": "Ray workers for each trial; 0 runs the trials in this process, one after another. Unset: 1.",
    "max_minutes": "Stop the whole sweep after this long, with checkpoints, and rank the trials so far.",
}


def sweep_command(task: Any, function: Callable[..., Any]) -> click.Command:
    flags = [*map(_reworded, DATA_FLAGS), *sweep_flags(function)]
    return click.Command("sweep", params=flags, callback=lambda **values: run_sweep(task, function, given(values)))


def sweep_flags(function: Callable[..., Any]) -> list[click.Parameter]:
    return [_SEARCH_FLAG, *flags_of(SweepOptions), *map(_reworded, training_flags(function))]


def run_sweep(
    task: Any, function: Callable[..., Any], options: dict[str, Any], usual: Mapping[str, Domain] | None = None
) -> None:
    """`usual` is searched too, but for the options that the flags set or search themselves."""
    search: dict[str, Domain] = {}
    for text in options.pop("search", ()):
        name, domain = _parse(text, function)
        if name in search:
            raise InputError(f"{name} is searched twice")
        search[name] = domain
        if click.get_current_context().get_parameter_source(name) is click.core.ParameterSource.DEFAULT_MAP:
            del options[name]  # like any flag, --search overrides the config file
    search = {name: domain for name, domain in (usual or {}).items() if name not in options} | search
    valid = options.pop("valid", None)
    print_json(asdict(distseq.sweep(task, search=search, valid=valid, **options)))


def _parse(text: str, function: Callable[..., Any]) -> tuple[str, Domain]:
    name, _, domain = text.partition("=")
    kind, has_kind, listed = domain.partition(":")
    if not has_kind:
        raise InputError(f"--search takes {_FORMS}, got {text!r}")
    name, kind = name.strip().removeprefix("--").replace("-", "_"), kind.strip().lower().replace("-", "")
    if kind not in _KINDS:
        raise InputError(f"--search {text}: unknown kind {kind!r}; {suggestion(kind, _KINDS)}")
    option, context = searchable(name, function), click.get_current_context()
    flag = next((flag for flag in context.command.params if flag.name == name), None)
    if flag is None:
        raise InputError(f"{name} has no flag, so only distseq.sweep can search it")
    try:
        values = [
            None if word.lower() == "none" and type(None) in option.kinds else flag.type.convert(word, None, context)
            for word in map(str.strip, next(csv.reader([listed], skipinitialspace=True), []))
        ]
    except (click.BadParameter, csv.Error) as error:
        raise InputError(f"--search {text}: {error}") from None
    if kind in ("grid", "choice"):
        return name, _KINDS[kind](values)
    if len(values) != 2:
        raise InputError(f"--search {text}: {kind} takes two numbers, LOW,HIGH")
    return name, _KINDS[kind](*values)


def _reworded(flag: click.Parameter) -> click.Parameter:
    if isinstance(flag, click.Option) and flag.name in _HELP_IN_A_SWEEP:
        flag = copy.copy(flag)
        flag.help = _HELP_IN_A_SWEEP[str(flag.name)]
    return flag
