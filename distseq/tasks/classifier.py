"""A label or a number for each row."""

from collections import defaultdict
from typing import Annotated, Literal

import torch

import distseq
from distseq import AtLeast
from distseq.tasks.choosing import Split, choose_columns, choose_split, is_regression
from distseq.tasks.defaults import run_defaults
from distseq.tasks.encoders import EncoderName
from distseq.tasks.features import Features, Reader, embedded, projected, side_by_side, symbols_and_numbers


def classifier(
    data: distseq.Columns,
    *,
    input: Annotated[tuple[str, ...] | None, "The columns to read. Unset: the obvious ones."] = None,
    target: Annotated[str | None, "The column to predict. Unset: the obvious one."] = None,
    encoder: Annotated[Literal[EncoderName, "bag"], "What reads the sequence; bag ignores its order."] = "lstm",
    embedding: Annotated[int, "Features that a step gets from each input.", AtLeast(1)] = 100,
    hidden: Annotated[int, "Units in each direction, or the width of another encoder.", AtLeast(1)] = 128,
    layers: Annotated[int | None, "Layers of the encoder. Unset: 1 if it is recurrent, else 2.", AtLeast(1)] = None,
    dropout: Annotated[float, "The share of features dropped around the encoder.", AtLeast(0)] = 0.3,
    split: Annotated[Split | None, "What to cut strings into. Unset: words, if they hold several."] = None,
    numeric: Annotated[tuple[str, ...], "Inputs whose whole numbers are amounts, not ids."] = (),
    regression: Annotated[bool | None, "Predict a number, not a label. Unset: if the target has fractions."] = None,
) -> distseq.Task:
    """Predict a label or a number for each sentence, document, time series or bag."""
    columns, target = choose_columns(data, input, target, per_row=True)
    is_number = is_regression(data, target, regression, per_row=True)
    targets = data.floats(target, vectors=False, per_row=True) if is_number else data.labels(target, per_row=True)

    symbols, numbers = symbols_and_numbers(data, columns, numeric)
    # Lists with as many steps as each other run in step, as a long table's do. Each text is a sequence of its own.
    sequences: dict[object, list[Features]] = defaultdict(list)
    for name in symbols:
        cut = (split or choose_split(data, name, is_alone=len(columns) == 1)) if data.kind(name) == "text" else None
        part = embedded(data, name, embedding, split=cut, lowercase=cut == "words")
        sequences[name if cut else (part.depth, part.steps)].append(part)
    for part in projected(data, numbers, embedding, depth=1):
        sequences[part.depth, part.steps].append(part)
    # The first input's steps are what batch_tokens counts.
    longest_first = sorted(map(side_by_side, sequences.values()), key=lambda part: -part.steps)
    if not any(part.depth for part in longest_first):
        raise distseq.InputError(f"the inputs {columns} hold no sequence; for a long table, pass --group-by")

    reader = Reader(encoder, hidden, layers, dropout)
    rows = side_by_side([reader.pooled(part, 0) for part in longest_first])
    if len(longest_first) > 1:  # so that the inputs can interact
        rows = reader.dense(rows)
    return distseq.Task(
        model=reader.scores(rows, targets),
        criterion=torch.nn.MSELoss() if is_number else torch.nn.CrossEntropyLoss(label_smoothing=0.1),
        inputs=rows.fields,
        targets=targets,
        in_step=[[part.fields for part in parts] for parts in sequences.values()],
        metrics={"mean_error": distseq.MeanError()} if is_number else None,
        schedule=distseq.linear_decay,
        defaults=run_defaults(rows.steps, rows=targets.tokens),
    )
