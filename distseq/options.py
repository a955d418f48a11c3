"""The options of a run. Each is a keyword in Python and a flag on the command line. No heavy imports here."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from distseq.errors import InputError, suggestion

BUILT_IN_TASKS = ("tagger", "classifier", "lm", "ctc")
Workers = int | tuple[int, int]


@dataclass(frozen=True)
class AtLeast:
    bound: float


@dataclass(frozen=True, kw_only=True)
class Resources:
    """Where the work runs. None of these changes its result beyond float rounding."""

    workers: Annotated[
        Workers | None,
        "Ray workers, N or MIN:MAX; 0 runs in this process. Unset: all GPUs of a cluster, else all its CPUs; "
        "off a cluster, 0 unless there are several GPUs.",
    ] = None
    device: Annotated[Literal["auto", "cpu", "cuda"], "auto uses GPUs where there are some."] = "auto"
    cpus_per_worker: Annotated[
        int | None, "Threads for each worker. Unset: 1 on a cluster, else an equal share of the cores.", AtLeast(1)
    ] = None
    micro_batch_tokens: Annotated[
        int | None, "Most tokens on a device at once; a step accumulates over the rest. Unset: no cap.", AtLeast(1)
    ] = None
    max_restarts: Annotated[int, "How often lost workers are replaced before giving up.", AtLeast(0)] = 10
    cache: Annotated[
        str | None,
        "Folder for encoded data. Unset: $DISTSEQ_CACHE, else beside the run on a cluster, else ~/.cache/distseq.",
    ] = None
    quiet: Annotated[bool, "Show warnings but no progress."] = False

    def __post_init__(self) -> None:
        check_values(type(self), vars(self))
        if isinstance(self.workers, tuple) and not 1 <= self.workers[0] <= self.workers[1]:
            raise InputError(f"workers as MIN:MAX needs 1 <= MIN <= MAX, got {self.workers[0]}:{self.workers[1]}")
        if isinstance(self.workers, int) and self.workers < 0:
            raise InputError(f"workers must be at least 0, got {self.workers}")


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How to train. A task may bring its own defaults for these."""

    epochs: Annotated[int, "Passes over the training data.", AtLeast(1)] = 10
    batch_tokens: Annotated[int, "Token budget of one step, over all workers.", AtLeast(1)] = 1024
    seed: Annotated[int, "Decides the initial weights, the batches and the dropout masks.", AtLeast(0)] = 0
    learning_rate: Annotated[float | None, "Replaces the rate of the task's optimiser.", AtLeast(0)] = None
    clip_norm: Annotated[float, "Largest gradient norm; 0 turns clipping off.", AtLeast(0)] = 5.0
    precision: Annotated[Literal["float32", "float64", "bfloat16"], "bfloat16 is autocast."] = "float32"
    compress_gradients: Annotated[
        bool, "Send gradients as bfloat16: half the traffic, but runs on unlike worker counts then drift apart."
    ] = False
    max_steps: Annotated[int | None, "Stop at this step, with a checkpoint. Changes no schedule.", AtLeast(1)] = None
    max_minutes: Annotated[float | None, "Stop after training this long, with a checkpoint.", AtLeast(0)] = None
    validate_every: Annotated[int | None, "Validate every so many steps as well as every epoch.", AtLeast(1)] = None
    monitor: Annotated[str | None, "The metric that picks the best checkpoint. Unset: the task's first."] = None
    stop_at: Annotated[float | None, "Stop once the monitored metric reaches this value."] = None
    patience: Annotated[int | None, "Stop after so many validations with no improvement.", AtLeast(1)] = None
    checkpoint_every: Annotated[int | None, "Save every so many steps as well as every epoch.", AtLeast(1)] = None
    checkpoint_minutes: Annotated[float, "Save when the last checkpoint is this old.", AtLeast(0)] = 10.0
    keep_checkpoints: Annotated[int, "How many recent checkpoints stay, besides the best.", AtLeast(1)] = 3
    log_every: Annotated[int, "Write every so many steps to metrics.jsonl.", AtLeast(1)] = 10

    def __post_init__(self) -> None:
        check_values(RunOptions, vars(self))


@dataclass(frozen=True)
class Option:
    """One keyword-only argument of an options class or a task function."""

    name: str
    kind: Any
    default: Any
    help: str
    minimum: float | None

    @property
    def kinds(self) -> tuple[Any, ...]:
        """The members of a union, or the one type."""
        return get_args(self.kind) if get_origin(self.kind) in (Union, types.UnionType) else (self.kind,)


def options_of(function: Callable[..., Any]) -> dict[str, Option]:
    """Every argument that can be given by keyword and has a default, or can only be given by keyword."""
    found = {}
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if parameter.default is parameter.empty and parameter.kind is not parameter.KEYWORD_ONLY:
            continue
        kind = parameter.annotation
        if kind is parameter.empty:
            kind = Any if parameter.default in (None, parameter.empty) else type(parameter.default)
        kind, *notes = get_args(kind) if get_origin(kind) is Annotated else (kind,)
        help_text = next((note for note in notes if isinstance(note, str)), "")
        minimum = next((note.bound for note in notes if isinstance(note, AtLeast)), None)
        found[name] = Option(name, kind, parameter.default, help_text, minimum)
    return found


def check_values(function: Callable[..., Any], values: Mapping[str, Any]) -> None:
    for name, option in options_of(function).items():
        value = values.get(name, option.default)
        if value is inspect.Parameter.empty:
            raise InputError(f"{name} is required")
        if not any(_fits(value, kind) for kind in option.kinds):
            wanted = " or ".join(_spelled(kind) for kind in option.kinds)
            raise InputError(f"{name} must be {wanted}, got {value!r}")
        if value is not None and option.minimum is not None and not value >= option.minimum:
            raise InputError(f"{name} must be at least {option.minimum}, got {value}")


def sort_options(given: Mapping[str, Any], *owners: Callable[..., Any]) -> list[dict[str, Any]]:
    """Deals keywords out to the classes or functions that declare them, and checks the values."""
    declared = [options_of(owner) for owner in owners]
    known = [name for options in declared for name in options]
    for name in known:
        if known.count(name) > 1:
            raise InputError(f"the task's option {name!r} is also one of distseq's; rename it, or use Task(defaults=)")
    for name in given:
        if name not in known:
            raise InputError(f"unknown option {name!r}; {suggestion(name, known)}")
    dealt = [
        {name: _normalised(value, options[name]) for name, value in given.items() if name in options}
        for options in declared
    ]
    for owner, values in zip(owners, dealt, strict=True):
        check_values(owner, values)
    return dealt


def _normalised(value: Any, option: Option) -> Any:
    """JSON and TOML have lists for tuples, and one column name is a natural way to give a list of one."""
    if any(get_origin(kind) is tuple for kind in option.kinds):
        if isinstance(value, list):
            return tuple(value)
        if isinstance(value, str) and str not in option.kinds:
            return (value,)
    return str(value) if hasattr(value, "__fspath__") and str in option.kinds else value


def _fits(value: Any, kind: Any) -> bool:
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    if kind in (int, float):
        return isinstance(value, int | kind) and not isinstance(value, bool)
    kind = get_origin(kind) or kind
    return kind is Any or not isinstance(kind, type) or isinstance(value, kind)


def _spelled(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return "one of " + ", ".join(map(str, get_args(kind)))
    return "None" if kind is types.NoneType else getattr(kind, "__name__", str(kind))
