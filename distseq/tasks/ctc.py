"""A sequence of labels that is not aligned with the input's steps."""

import math
from typing import Annotated

from torch.nn import Linear, ReLU

import distseq
from distseq import AtLeast, nn
from distseq.tasks.choosing import Split, choose_columns, choose_split
from distseq.tasks.defaults import run_defaults
from distseq.tasks.encoders import EncoderName
from distseq.tasks.features import Reader, embedded, projected, side_by_side, symbols_and_numbers

# Equal neighbours need a blank between them, and some rows have more labels a step than the average row.
_OUTPUTS_A_LABEL = 3
_MOST_STRIDE = 4
_MOST_SYMBOLS = 200  # a target string with more distinct words than this is a transcript, to be spelled out


def ctc(
    data: distseq.Columns,
    *,
    input: Annotated[tuple[str, ...] | None, "The columns to read. Unset: the obvious ones."] = None,
    target: Annotated[str | None, "The column to predict. Unset: the obvious one."] = None,
    encoder: Annotated[EncoderName, "What reads the sequence."] = "lstm",
    embedding: Annotated[int, "Features that a step gets from each input.", AtLeast(1)] = 64,
    hidden: Annotated[int, "Units in each direction, or the Transformer's width.", AtLeast(1)] = 128,
    layers: Annotated[int, "Layers of the encoder.", AtLeast(1)] = 2,
    dropout: Annotated[float, "The share of features dropped around the encoder.", AtLeast(0)] = 0.1,
    split: Annotated[Split | None, "What to cut input strings into. Unset: words, if they hold several."] = None,
    target_split: Annotated[
        Split | None, f"What to cut target strings into. Unset: words, if there are at most {_MOST_SYMBOLS} kinds."
    ] = None,
    numeric: Annotated[tuple[str, ...], "Inputs whose whole numbers are amounts, not ids."] = (),
    stride: Annotated[
        int | None, f"Merge so many input steps into one. Unset: up to {_MOST_STRIDE}, if labels are few.", AtLeast(1)
    ] = None,
    upsample: Annotated[
        int | None, f"Outputs for each step. Unset: {_OUTPUTS_A_LABEL} or more for each label, on average.", AtLeast(1)
    ] = None,
) -> distseq.Task:
    """Predict a sequence of labels of any length: phones from letters, or a transcript from frames."""
    columns, target = choose_columns(data, input, target or _find_target(data, input), per_row=False)
    labels = data.labels(target, split=_target_split(data, target, target_split))
    if labels.depth != 1 or data.kind(target) == "float":
        raise distseq.InputError(f"the target {target!r} must hold a string or a flat list of labels in each row")

    def cut(column: str) -> Split | None:
        is_string = data.kind(column) == "text" and not data.depth(column)
        return (split or choose_split(data, column, is_alone=True)) if is_string else None

    symbols, numbers = symbols_and_numbers(data, columns, numeric)
    parts = [embedded(data, name, embedding, split=cut(name)) for name in symbols]
    parts += projected(data, numbers, embedding, depth=1)
    if any(part.depth != 1 or not 0 < part.steps == parts[0].steps for part in parts):
        raise distseq.InputError(f"the inputs {columns} must be strings, token lists or frames, all equally long")

    steps = side_by_side(parts)
    steps_a_label = steps.steps / labels.tokens
    stride = stride or min(max(int(steps_a_label / (2 * _OUTPUTS_A_LABEL)), 1), _MOST_STRIDE)
    upsample = upsample or math.ceil(_OUTPUTS_A_LABEL * stride / steps_a_label)
    if stride > 1:
        steps = steps.then(nn.Conv1d(steps.width, hidden, 2 * stride - 1, stride=stride), ReLU(), width=hidden)
    steps = Reader(encoder, hidden, layers, dropout).in_context(steps)
    scores = Linear(steps.width, upsample * (len(labels) + 1))  # the extra class is the blank
    return distseq.Task(
        model=steps.then(nn.Dropout(dropout), scores, nn.Upsample(upsample, split=True)).module,
        criterion=nn.CTC(),
        inputs=steps.fields,
        targets=labels,
        aligned=False,
        in_step=[[part.fields for part in parts]],
        metrics={
            "token_error": distseq.ErrorRate(of="tokens"),
            "sequence_error": distseq.ErrorRate(of="sequences"),
            "impossible_rows": distseq.ImpossibleRows(),
        },
        schedule=distseq.linear_decay,
        defaults={**run_defaults(steps.steps), "learning_rate": 2e-3 if encoder == "transformer" else 5e-3},
    )


def _find_target(data: distseq.Columns, inputs: tuple[str, ...] | None) -> str:
    """Frames are never the target, and of two columns, one that is not an input is."""
    frames = [name for name in data.names if data.kind(name) == "float"]
    others = [name for name in data.names if name not in (*frames, *(inputs or ()))]
    return choose_columns(data, inputs or frames, None, per_row=not any(map(data.depth, others)))[1]


def _target_split(data: distseq.Columns, target: str, given: Split | None) -> Split | None:
    if given or data.depth(target) or data.kind(target) != "text":
        return given
    is_few = len(data.tokens(target, split="words", max_size=_MOST_SYMBOLS + 2)) <= _MOST_SYMBOLS + 1
    return choose_split(data, target, is_alone=True) if is_few else "characters"
