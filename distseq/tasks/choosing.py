"""Finds the input and target columns when the user names none, and what kind of target it is."""

from collections.abc import Sequence
from typing import Literal

import distseq

Split = Literal["words", "characters"]
_TARGET_NAMES = {"label", "labels", "target", "targets", "class", "tag", "tags", "ner_tags"}
_INPUT_NAMES = {"tokens", "words", "text", "sentence", "sentences", "features", "input", "inputs", "input_ids"}
_TIME_NAMES = {"time", "timestamp", "date", "datetime"}
_BOOKKEEPING = {"id", "idx", "index", "step", "t", *_TIME_NAMES}
_SURELY_CLASSES, _MOST_CLASSES, _FEWEST_EXAMPLES_A_CLASS = 20, 100, 5
_MOST_EVENTS = 1000


def choose_columns(
    data: distseq.Columns, inputs: Sequence[str] | None, target: str | None, *, per_row: bool
) -> tuple[list[str], str]:
    """The inputs and the target. `per_row` says that the target is one value a row."""
    target = target or _find_target(data, _others(data, inputs or ()), per_row)
    if not inputs:
        return choose_inputs(data, [target]), target
    if target.casefold() in (name.casefold() for name in inputs):
        raise distseq.InputError(f"{target!r} is the target, so it cannot also be in --input")
    return list(dict.fromkeys(inputs)), target


def _others(data: distseq.Columns, taken: Sequence[str]) -> list[str]:
    excluded = _BOOKKEEPING | {name.casefold() for name in taken}
    return [name for name in data.names if name.casefold() not in excluded and data.kind(name) != "other"]


def _find_target(data: distseq.Columns, names: list[str], per_row: bool) -> str:
    usual = [name for name in names if name == data.usual[1] and not per_row]
    named = [name for name in names if name.casefold() in _TARGET_NAMES]
    # In a long table the only single value is the id of the group, so only two plain columns settle it by shape.
    shaped = [name for name in names if (data.depth(name) == 0) == per_row and (len(data.names) == 2 or not per_row)]
    if len(found := usual or named or shaped) != 1:
        raise _unclear("target", found or names or data.names)
    return found[0]


def choose_inputs(data: distseq.Columns, taken: Sequence[str] = ()) -> list[str]:
    """One obvious column, or several of floats."""
    names = _others(data, taken)
    if data.usual[0] in names:
        return [str(data.usual[0])]
    sequences = [name for name in names if data.depth(name)]
    texts = [name for name in names if not data.depth(name) and data.kind(name) == "text"]
    named = [name for name in sequences + texts if name.casefold() in _INPUT_NAMES]
    found = [name for name in named if name in sequences] or named or sequences or texts
    if len(found) != 1 and {data.kind(name) for name in found} != {"float"}:
        raise _unclear("input", found or names or data.names)
    return found


def _unclear(flag: str, names: Sequence[str]) -> distseq.InputError:
    listed = ", ".join(map(repr, names[:8])) + ", ..." * (len(names) > 8)
    return distseq.InputError(f"cannot tell which column is the {flag}; pass --{flag} (the data has {listed})")


def choose_split(data: distseq.Columns, column: str, *, is_alone: bool) -> Split | None:
    """Strings of about one word are tokens, unless there is no other sequence: then they are names or DNA."""
    words, strings = (data.tokens(column, split=split, max_size=1).tokens for split in ("words", None))
    if words > 1.5 * strings:
        return "words"
    return "characters" if is_alone and not data.depth(column) else None


def is_event_log(data: distseq.Columns, column: str) -> bool:
    """Whether a column of strings repeats a few names beside a time, as in a long table that was not grouped."""
    if not any(name.casefold() in _TIME_NAMES for name in data.names):
        return False
    found = data.tokens(column, max_size=_MOST_EVENTS + 2)
    return len(found) - 1 <= min(_MOST_EVENTS, found.tokens // _FEWEST_EXAMPLES_A_CLASS)


def common_numbers(data: distseq.Columns, column: str, *, per_row: bool = False) -> tuple[list[float], int]:
    """A numeric column's commonest values, at most one more than there can be classes, and how many values it has."""
    found = data.tokens(column, max_size=_MOST_CLASSES + 2, per_row=per_row)
    return [float(text) for text in found.vocabulary[1:]], found.tokens


def is_regression(data: distseq.Columns, target: str, regression: bool | None, *, per_row: bool) -> bool:
    """Whole numbers are classes even as floats, which is how Spark and many CSV files hold them."""
    if regression is not None:
        return regression
    if data.kind(target) not in ("integer", "float"):
        return False
    values, count = common_numbers(data, target, per_row=per_row)
    if not all(value.is_integer() for value in values):
        return True
    if len(values) > max(_SURELY_CLASSES, min(_MOST_CLASSES, count // _FEWEST_EXAMPLES_A_CLASS)):
        raise distseq.InputError(
            f"column {target!r} holds many different whole numbers; "
            "pass --regression if they are amounts, or --no-regression if they are classes"
        )
    return False
