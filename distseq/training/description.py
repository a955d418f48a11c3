"""A task as JSON. Rebuilding it calls only the constructors of torch.nn's and distseq's public classes."""

from __future__ import annotations

import inspect
import json
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

import distseq
from distseq.data.fields import Field
from distseq.errors import InputError
from distseq.nn import DAG
from distseq.training.metrics import Metric
from distseq.training.task import Task

# What evaluation and prediction need. The optimiser and the schedule always come from the user's code.
_STORED = ("model", "criterion", "inputs", "targets", "metrics", "decode", "aligned", "in_step", "streams")
_CONTAINERS = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict)


class NeedsCode(Exception):
    """The task has a part that only the user's code can make."""


def describe_task(task: Task) -> dict[str, Any]:
    """Either `{"task": description}` or `{"needs_code": the first part that cannot be described}`."""
    try:
        described = json.loads(json.dumps(_describe({name: getattr(task, name) for name in _STORED}, {})))
        with torch.random.fork_rng(devices=[]):
            rebuilt = rebuild_task(described)
    except NeedsCode as part:
        return {"needs_code": str(part)}
    except (TypeError, ValueError, RuntimeError) as error:
        return {"needs_code": f"a module that its attributes do not rebuild ({error})"}
    ours, theirs = outline(task.network), outline(rebuilt.network)
    changed = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    return {"needs_code": f"{changed[0]}, which was changed after it was made"} if changed else {"task": described}


def rebuild_task(described: Any) -> Task:
    return Task(**_rebuild(described, {}))


def outline(network: Module) -> dict[str, Any]:
    """Each module's class, plain settings and weight shapes, by name: what tells two models apart."""
    found: dict[str, Any] = {}
    for path, module in network.named_modules(remove_duplicate=False):
        found[path] = type(module).__name__
        settings = {name: value for name, value in vars(module).items() if name != "training" and name[0] != "_"}
        found |= {f"{path}:{name}": repr(value) for name, value in settings.items() if _is_plain(value)}
        if isinstance(module, DAG):
            found[f"{path}:edges"] = json.dumps({k: v for k, v in module.structure().items() if k != "nodes"})
    tensors = {name: value for name, value in network.state_dict().items() if isinstance(value, Tensor)}
    return found | {name: str(list(value.shape)) for name, value in tensors.items()}


def _is_plain(value: Any) -> bool:
    return (
        all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, int | float | str | None)
    )


def _public_class(name: str) -> type | None:
    home, _, short = name.rpartition(".")
    public = {"torch.nn": torch.nn, "distseq.nn": distseq.nn, "distseq": distseq}.get(home)
    found = getattr(public, short, None) if public and short in dir(public) else None
    return found if isinstance(found, type) and issubclass(found, Module | Field | Metric) else None


def _describe(value: Any, seen: dict[int, int]) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, int | float | str | None):
        return value
    if isinstance(value, Tensor):
        return {"tensor": value.tolist(), "dtype": str(value.dtype).removeprefix("torch.")}
    if isinstance(value, list | tuple):
        items = [_describe(item, seen) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, dict):
        return {"dict": [[key, _describe(item, seen)] for key, item in value.items()]}
    if id(value) in seen:  # a module used twice stays one module
        return {"same_as": seen[id(value)]}
    names = (f"{home}.{type(value).__name__}" for home in ("torch.nn", "distseq.nn", "distseq"))
    if (name := next((name for name in names if _public_class(name) is type(value)), None)) is None:
        raise NeedsCode(getattr(value, "__name__", type(value).__name__))
    if isinstance(value, Module) and (value._forward_hooks or value._forward_pre_hooks or "forward" in vars(value)):
        raise NeedsCode(f"a hook on {name}")
    seen[id(value)] = number = len(seen)
    arguments = {key: _describe(item, seen) for key, item in _arguments(value).items()}
    return {"class": name, "id": number, "arguments": arguments}


def _arguments(value: Any) -> dict[str, Any]:
    """Constructor arguments are read back from the attributes of the same names."""
    if isinstance(value, DAG):
        return dict(value.structure())
    if isinstance(value, _CONTAINERS):
        return dict(value._modules)
    arguments = {}
    for name, parameter in inspect.signature(type(value)).parameters.items():
        if name.startswith("_") or not hasattr(value, name) or inspect.ismethod(given := getattr(value, name)):
            continue
        if isinstance(parameter.default, bool) and isinstance(given, Tensor | None):  # such as Linear's bias
            given = given is not None
        if parameter.kind is parameter.VAR_POSITIONAL:
            arguments["*"] = list(given)
        elif given is not parameter.default:
            arguments[name] = given
    return arguments


def _rebuild(value: Any, made: dict[int, Any]) -> Any:
    match value:
        case {"float": text}:
            return float(text)
        case {"tensor": numbers, "dtype": dtype}:
            return torch.tensor(numbers, dtype=vars(torch)[dtype])
        case {"tuple": items}:
            return tuple(_rebuild(items, made))
        case {"dict": items}:
            return {key: _rebuild(item, made) for key, item in items}
        case {"same_as": number}:
            return made[number]
        case {"class": name, "id": number, "arguments": described}:
            if (kind := _public_class(name)) is None:
                raise InputError(f"the stored model uses {name!r}, which is not a public class of torch.nn or distseq")
            arguments = {key: _rebuild(item, made) for key, item in described.items()}
            if kind in _CONTAINERS:
                made[number] = kind()
                for key, child in arguments.items():
                    made[number].add_module(key, child)
            else:
                made[number] = (DAG.from_structure if kind is DAG else kind)(*arguments.pop("*", ()), **arguments)
            return made[number]
    return [_rebuild(item, made) for item in value] if isinstance(value, list) else value
