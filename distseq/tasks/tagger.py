"""A label or a number for each step."""

import re
from typing import Annotated, Any

import torch

import distseq
from distseq import AtLeast, nn
from distseq.tasks.choosing import Split, choose_columns, choose_split, is_regression
from distseq.tasks.defaults import run_defaults
from distseq.tasks.encoders import EncoderName
from distseq.tasks.features import Reader, embedded, projected, side_by_side, spelled, symbols_and_numbers

_MOST_CRF_TAGS = 100  # a CRF's cost grows with the square of this


def tagger(
    data: distseq.Columns,
    *,
    input: Annotated[tuple[str, ...] | None, "The columns to read. Unset: the obvious ones."] = None,
    target: Annotated[str | None, "The column to predict. Unset: the obvious one."] = None,
    encoder: Annotated[EncoderName, "What reads the sequence."] = "lstm",
    embedding: Annotated[int, "Features that a step gets from each input.", AtLeast(1)] = 100,
    hidden: Annotated[int, "Units in each direction, or the Transformer's width.", AtLeast(1)] = 128,
    layers: Annotated[int | None, "Layers of the encoder. Unset: 1, or 2 for a Transformer.", AtLeast(1)] = None,
    dropout: Annotated[float, "The share of features dropped around the encoder.", AtLeast(0)] = 0.3,
    characters: Annotated[bool, "Also read the spelling of the first column of text tokens."] = True,
    crf: Annotated[bool | None, f"Choose a row's labels jointly. Unset: with up to {_MOST_CRF_TAGS} labels."] = None,
    split: Annotated[Split, "What the steps are, in a column that has one string a row."] = "words",
    numeric: Annotated[tuple[str, ...], "Inputs whose whole numbers are amounts, not ids."] = (),
    regression: Annotated[bool | None, "Predict numbers, not labels. Unset: if the target has fractions."] = None,
    ignore: Annotated[str | None, "A label that marks a step as unlabelled. Unset: -100 among integers."] = None,
) -> distseq.Task:
    """Predict a label or a number for each step of a sequence."""
    columns, target = choose_columns(data, input, target, per_row=False)

    def cut(column: str) -> Split | None:
        return split if data.kind(column) == "text" and not data.depth(column) else None

    if not data.depth(target) and not cut(target):
        raise distseq.InputError(
            f"column {target!r} has one value a row, not one a step; use the classifier, or --group-by for a long table"
        )
    targets: distseq.Field
    if is_regression(data, target, regression, per_row=False):
        targets = data.floats(target)
    else:
        targets = data.labels(target, split=cut(target), ignore=ignore)

    symbols, numbers = symbols_and_numbers(data, columns, numeric)
    texts = [name for name in symbols if data.kind(name) == "text"]
    # A step may itself be a sentence.
    cuts = {name: cut(name) or choose_split(data, name, is_alone=False) for name in texts}
    words = [name for name in texts if characters and not cuts[name]][:1]
    # The spelling keeps the case, so that "The" and "the" can share an embedding.
    parts = [embedded(data, name, embedding, split=cuts.get(name), lowercase=name in words) for name in symbols]
    parts += [spelled(data, name) for name in words] + projected(data, numbers, embedding, depth=targets.depth)
    for part in parts:
        if part.depth < targets.depth:
            raise distseq.InputError(f"column {part.fields.columns[0]!r} has no value for each step of {target!r}")

    reader = Reader(encoder, hidden, layers, dropout)
    steps = reader.in_context(side_by_side([reader.pooled(part, targets.depth) for part in parts]))
    fields = sorted((part.fields for part in parts), key=lambda field: field.depth)
    criterion, metrics = _objective(data, targets, crf)
    return distseq.Task(
        model=reader.scores(steps, targets),
        criterion=criterion,
        inputs=steps.fields,
        targets=targets,
        in_step=[fields] if fields[0].depth == targets.depth else [],
        metrics=metrics,
        schedule=distseq.linear_decay,
        defaults=run_defaults(steps.steps),
    )


def _objective(
    data: distseq.Columns, targets: distseq.Field, crf: bool | None
) -> tuple[torch.nn.Module, dict[str, Any]]:
    if not isinstance(targets, distseq.Labels):
        if crf:
            raise distseq.InputError("--crf needs labels, but the target is a number")
        return torch.nn.MSELoss(), {"mean_error": distseq.MeanError()}
    metrics: dict[str, Any] = {"accuracy": distseq.Accuracy()}
    if has_spans := _marks_spans(targets.vocabulary):
        metrics = {"f1": distseq.SpanF1(), **metrics}
    if not (len(targets) <= _MOST_CRF_TAGS if crf is None else crf):
        return torch.nn.CrossEntropyLoss(), metrics
    return _span_crf(data, targets) if has_spans else nn.CRF(len(targets)), metrics


def _span_crf(data: distseq.Columns, tags: distseq.Labels) -> nn.CRF:
    """It decodes only whole spans, unless the data breaks their rules, as IOB1 does by opening a span with I."""
    strict = nn.CRF.bio(tags.vocabulary)
    allowed: Any = strict.allowed
    return strict if all(allowed[before][after] for before, after in data.transitions(tags)) else nn.CRF(len(tags))


def _marks_spans(names: tuple[str, ...]) -> bool:
    prefixed = all(re.fullmatch(r"O|[BIESLU]-.+", name) for name in names) and names != ("O",)
    return prefixed or {"B", "I"} <= set(names) <= set("BIOES")
