"""Flags from the keywords of an options class or a task function, so that each option is declared once."""

from __future__ import annotations

import inspect
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click

from distseq.errors import InputError, suggestion
from distseq.options import Option, options_of


def flags_of(*owners: Callable[..., Any]) -> list[click.Parameter]:
    return [_flag(option) for owner in owners for option in options_of(owner).values() if _parser(option)]


def given(values: dict[str, Any]) -> dict[str, Any]:
    """Without the flags that the user left alone, so that a task's own defaults apply."""
    source = click.get_current_context().get_parameter_source
    return {name: value for name, value in values.items() if source(name) is not click.core.ParameterSource.DEFAULT}


def config_flag() -> click.Parameter:
    text = "A TOML file of options, such as epochs = 5. Flags override it."
    kind = click.Path(exists=True, dir_okay=False, path_type=Path)
    return click.Option(["--config"], type=kind, is_eager=True, expose_value=False, callback=_read_config, help=text)


def _read_config(context: click.Context, _: click.Parameter, file: Path | None) -> None:
    if file is None:
        return
    try:
        settings = {name.replace("-", "_"): v for name, v in tomllib.loads(file.read_text("utf-8-sig")).items()}
    except ValueError as error:
        raise InputError(f"{file} is not TOML in UTF-8: {error}") from None
    known = {str(parameter.name): parameter for parameter in context.command.params if parameter.expose_value}
    for name in settings.keys() - known.keys():
        raise InputError(f"{file}: unknown option {name!r}; {suggestion(name, known)}")
    # As text, like flags: click would otherwise round epochs = 2.5 down without a word.
    context.default_map = {name: _as_text(value, known[name]) for name, value in settings.items()}


def _as_text(value: Any, parameter: click.Parameter) -> str | list[str]:
    items = [str(item) for item in (value if isinstance(value, list) else [value])]
    return items if parameter.multiple else ",".join(items)


def _flag(option: Option) -> click.Option:
    name, is_required = option.name.replace("_", "-"), option.default is inspect.Parameter.empty
    settings: dict[str, Any] = {"required": True} if is_required else {"default": option.default}
    if _parser(option) is click.BOOL:
        return click.Option([f"--{name}/--no-{name}", option.name], help=option.help, show_default=True, **settings)
    return click.Option(
        [f"--{name}", option.name], type=_parser(option), help=option.help, show_default=True, **settings
    )


def _parser(option: Option) -> Any:
    kinds = [kind for kind in option.kinds if kind is not type(None)]
    if option.name == "workers":
        return _Workers()
    if tuples := [kind for kind in kinds if get_origin(kind) is tuple]:
        return _Several(get_args(tuples[0])[0])
    if get_origin(kinds[0]) is Literal:
        return _Choice(get_args(kinds[0]), case_sensitive=False)
    return {int: click.INT, float: click.FLOAT, bool: click.BOOL, str: click.STRING, Any: click.STRING}.get(kinds[0])


class _Choice(click.Choice):
    def get_invalid_choice_message(self, value: Any, ctx: click.Context | None) -> str:
        return f"{value!r}; {suggestion(str(value), map(str, self.choices))}"


class _Workers(click.ParamType):
    name = "N|MIN:MAX"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        counts = tuple(click.INT(part, param, ctx) for part in str(value).split(":", 1))
        return counts if len(counts) > 1 else counts[0]


class _Several(click.ParamType):
    name = "A,B,..."

    def __init__(self, kind: type) -> None:
        self.item = click.types.convert_type(kind)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str):
            return value
        return tuple(self.item.convert(part.strip(), param, ctx) for part in value.split(","))
