"""Turns input columns of any type into a vector for each step, and steps into a vector for each row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch.nn import Embedding, Linear, Module, ReLU, Sequential

import distseq
from distseq import nn
from distseq.tasks.choosing import common_numbers
from distseq.tasks.encoders import EncoderName, sequence_encoder

MOST_TOKENS = 100_000  # in a vocabulary


@dataclass(frozen=True)
class Features:
    """`module(fields)` gives `width` features under `depth` ragged axes, for `steps` steps of the training data."""

    fields: Any
    module: Module
    width: int
    depth: int
    steps: int

    def then(self, *modules: Module, **changes: int) -> "Features":
        before = list(self.module) if isinstance(self.module, Sequential) else [self.module]
        return replace(self, module=Sequential(*before, *modules), **changes)


def side_by_side(parts: Sequence[Features]) -> Features:
    if len(parts) == 1:
        return parts[0]
    joined = Sequential(nn.ParallelTable(*(part.module for part in parts)), nn.JoinTable(-1))
    width = sum(part.width for part in parts)
    return replace(parts[0], fields=[part.fields for part in parts], module=joined, width=width)


def embedded(data: distseq.Columns, column: str, width: int, **reading: Any) -> Features:
    """Tokens seen once stay unknown, so that training meets the unknown token too."""
    tokens = data.tokens(column, min_count=2, max_size=MOST_TOKENS, **reading)
    table = Embedding(len(tokens), width)
    torch.nn.init.normal_(table.weight, std=0.3)  # torch's 1 takes a rare token many epochs to forget
    return Features(tokens, table, width, tokens.depth, tokens.tokens)


def spelled(data: distseq.Columns, column: str) -> Features:
    """A vector for each token, from its characters."""
    letters = data.characters(column)
    reader = Sequential(Embedding(len(letters), 32), nn.LSTM(32, 64, bidirectional=True), nn.FinalStates())
    return Features(letters, nn.MapReduce(reader), 128, letters.depth - 1, 0)


def projected(data: distseq.Columns, columns: Sequence[str], width: int, *, depth: int) -> list[Features]:
    """Scaled numbers. Columns nested deeper than `depth` hold vectors. Those of one shape share a field."""
    parts = []
    for own_depth in sorted({data.depth(name) for name in columns}):
        floats = data.floats([name for name in columns if data.depth(name) == own_depth], vectors=own_depth > depth)
        parts.append(Features(floats, Linear(len(floats), width), width, floats.depth, floats.tokens))
    return parts


def symbols_and_numbers(
    data: distseq.Columns, columns: Sequence[str], numeric: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The columns to embed, and those to scale. Whole numbers among other columns may be either, so they are both."""
    forced = {name.casefold() for name in numeric}
    for name in forced - {name.casefold() for name in columns}:
        raise distseq.InputError(f"--numeric names {name!r}, which is not among the inputs {list(columns)}")
    symbols, numbers = [], []
    for name in columns:
        kind = data.kind(name)
        if kind == "other":
            raise distseq.InputError(f"column {name!r} holds neither text nor numbers; leave it out of --input")
        is_number = kind == "float" or name.casefold() in forced
        is_number = is_number or (kind == "integer" and min(common_numbers(data, name)[0], default=0) < 0)
        if not is_number:
            symbols.append(name)
        if is_number or (kind == "integer" and len(columns) > 1):
            numbers.append(name)
    return symbols, numbers


@dataclass(frozen=True)
class Reader:
    """The layers above the features. The encoder "bag" takes each step alone, so that order does not matter."""

    encoder: EncoderName | Literal["bag"]
    hidden: int
    layers: int | None
    dropout: float

    def __post_init__(self) -> None:
        if self.dropout >= 1:
            raise distseq.InputError(f"dropout must be below 1, got {self.dropout}")

    def in_context(self, steps: Features) -> Features:
        """Along the innermost axis."""
        layers = self.layers or (1 if self.encoder in ("lstm", "gru") else 2)
        if self.encoder == "bag":
            for _ in range(layers):
                steps = self.dense(steps)
            return steps
        module, width = sequence_encoder(self.encoder, steps.width, self.hidden, layers=layers, dropout=self.dropout)
        return steps.then(nn.Dropout(self.dropout), module, width=width)

    def pooled(self, steps: Features, depth: int) -> Features:
        """Reads and pools one level of nesting after another, until `depth` are left."""
        while steps.depth > depth:
            steps = self.in_context(steps)
            pools = nn.ConcatTable(nn.GatedAttention(steps.width, 64), nn.Reduce("max"))
            steps = steps.then(pools, nn.JoinTable(-1), width=2 * steps.width, depth=steps.depth - 1)
        return steps

    def dense(self, steps: Features) -> Features:
        return steps.then(nn.Dropout(self.dropout), Linear(steps.width, self.hidden), ReLU(), width=self.hidden)

    def scores(self, steps: Features, target: distseq.Field) -> Module:
        return steps.then(nn.Dropout(self.dropout), Linear(steps.width, len(target))).module
