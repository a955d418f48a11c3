"""One row's inputs, targets and predictions as text, side by side where their steps line up."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal

import pyarrow as pa

from distseq.data.fields import END, IGNORED, Field, Floats, Labels, Symbols, Tokens
from distseq.nn.tables import leaves
from distseq.training.task import Task

MOST_STEPS, MOST_LETTERS, MOST_STEP_LETTERS = 60, 600, 40
_STEPS_BEFORE_A_MISTAKE = 10


@dataclass(frozen=True)
class Line:
    name: str
    role: Literal["input", "target", "prediction"]
    texts: list[str]  # one for each step, or one for the row
    wrong: list[bool]


@dataclass(frozen=True)
class Comparison:
    whole: list[Line]
    stepwise: list[Line]
    shown: range  # of the steps
    steps: int


def compare(task: Task, row: pa.Table, predictions: list[pa.Array]) -> Comparison:
    lines: list[tuple[Field, Any, Any, Any]] = []  # field, role, value, and what it should be
    for field in sorted(leaves(task.inputs), key=lambda field: field.depth):
        # A column is shown once, although a model may read both its words and their spelling.
        if not any(field.columns == other.columns for other in [*leaves(task.targets), *(line[0] for line in lines)]):
            lines.append((field, "input", _value(field, row), None))
    for field, predicted in zip(leaves(task.targets), predictions, strict=True):
        value = _value(field, row)
        lines += [(field, "target", value, None), (field, "prediction", predicted[0].as_py(), value)]

    lengths = [len(value) for field, role, value, _ in lines if role == "target" and field.depth and task.aligned]
    steps, whole, stepwise = max(lengths, default=0), [], []
    for field, role, value, wanted in lines:
        name = "predicted" if role == "prediction" else ", ".join(field.columns)
        if field.depth and steps and len(value) == steps:
            stepwise.append(
                (name, role, value, [_is_wrong(field, *pair) for pair in zip(value, wanted or (), strict=False)])
            )
        else:
            as_written = row[field.columns[0]][0].as_py() if role == "input" and len(field.columns) == 1 else value
            whole.append(Line(name, role, [_text(as_written, MOST_LETTERS)], [_is_wrong(field, value, wanted)]))

    first_mistake = min((wrong.index(True) for *_, wrong in stepwise if True in wrong), default=0)
    start = max(min(first_mistake - _STEPS_BEFORE_A_MISTAKE, steps - MOST_STEPS), 0)
    shown = range(steps)[start : start + MOST_STEPS]
    columns = [
        Line(
            name, role, [_text(value[at], MOST_STEP_LETTERS) for at in shown], [any(wrong[at : at + 1]) for at in shown]
        )
        for name, role, value, wrong in stepwise
    ]
    return Comparison(whole, columns, shown, steps)


def _value(field: Field, row: pa.Table) -> Any:
    """The row cut into the steps that the model sees, before they become numbers."""
    values = (replace(field, lowercase=False) if isinstance(field, Symbols) else field).read(row)
    items = values.leaves.to_pylist()
    end = [END] if isinstance(field, Tokens) and field.marker == "end" else []
    for lengths in reversed(values.lengths):
        remaining = iter(items)
        items, end = [[*islice(remaining, length), *end] for length in lengths.tolist()], []
    return items[0]


def _is_wrong(field: Field, value: Any, wanted: Any) -> bool:
    """Numbers are never exact, so only symbols and ids are marked."""
    if isinstance(field, Floats):
        return False
    if isinstance(value, list) and isinstance(wanted, list):
        return len(value) != len(wanted) or any(_is_wrong(field, *pair) for pair in zip(value, wanted, strict=True))
    if isinstance(wanted, str) and isinstance(field, Symbols) and field.lowercase:
        wanted = wanted.lower()
    is_ignored = wanted == (field.ignore if isinstance(field, Labels) else IGNORED)
    return isinstance(wanted, str | int) and not is_ignored and value != wanted


def _text(value: Any, most: int) -> str:
    if isinstance(value, list):
        is_nested = any(isinstance(item, list) and len(item) > 1 for item in value[:most])
        text = (" | " if is_nested else " ").join(_text(item, most) for item in value[:most])
    else:
        text = f"{value:.5g}" if isinstance(value, float) else str(value)
    return text if len(text) <= most else f"{text[: most - 1]}…"
