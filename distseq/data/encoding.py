"""From a table of users' values to a table of numbers, and from that to tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from distseq.data.fields import Field, check_aligned
from distseq.data.nested import BadRow, Nested, offsets
from distseq.ragged import Ragged
from distseq.ragged.arrow import from_arrow
from distseq.ragged.layout import Layout

MAX_ROW_TOKENS = 1 << 24


@dataclass(frozen=True)
class Encoder:
    inputs: tuple[Field, ...]
    targets: tuple[Field, ...] = ()
    aligned: bool = True  # each target matches some input in length
    lockstep: bool = False  # all inputs match each other
    in_step: tuple[tuple[Field, ...], ...] = ()  # groups of inputs with the same steps in each row, shallowest first

    @property
    def columns(self) -> list[str]:
        return [name for field in self.inputs + self.targets for name in field.columns]

    def __call__(self, table: pa.Table) -> pa.Table:
        """A column for each field, then each row's size: the number of tokens in its first ragged input."""
        inputs, targets = ([field.encode(table) for field in fields] for fields in (self.inputs, self.targets))
        for target in targets if self.aligned else ():
            _check_some_aligned(target, inputs)
        for values in inputs[1:] if self.lockstep else ():
            check_aligned(values, inputs[0])
        for group in self.in_step:
            first, *others = (inputs[self.inputs.index(field)] for field in group)
            for values in others:
                check_aligned(first, values)
        for values in inputs + targets:
            too_long = values.leaves_per_row() > MAX_ROW_TOKENS
            if too_long.any():
                raise BadRow(int(too_long.argmax()), values.column, f"the row has over {MAX_ROW_TOKENS:,} tokens")
        columns = {str(place): values.to_arrow() for place, values in enumerate(inputs + targets)}
        counted = next((values for values in inputs if values.depth), inputs[0])
        return pa.table(columns | {"size": counted.leaves_per_row().astype(np.int32)})


def _check_some_aligned(target: Nested, inputs: list[Nested]) -> None:
    complaints = []
    for values in inputs:
        try:
            return check_aligned(target, values)
        except BadRow as complaint:
            complaints.append(complaint)
    raise max(complaints, key=lambda complaint: complaint.row)  # from the input that matched the longest


@dataclass(frozen=True)
class Batch:
    """Encoded rows: their ids in the data set, their token counts, and a value for each field."""

    rows: np.ndarray
    sizes: np.ndarray
    values: list[Tensor | Ragged]

    @staticmethod
    def from_table(encoded: pa.Table, rows: np.ndarray) -> Batch:
        return Batch(rows, encoded["size"].to_numpy().astype(np.int64), [from_arrow(c) for c in encoded.columns[:-1]])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, places: np.ndarray) -> Batch:
        values: list[Any] = [
            value[places if isinstance(value, Ragged) else torch.from_numpy(places)] for value in self.values
        ]
        return Batch(self.rows[places], self.sizes[places], values)

    def batches(self, chosen: list[np.ndarray]) -> list[Batch]:
        """`[self[places] for places in chosen]`, at a fraction of the cost when those are small."""
        counts = np.array([len(places) for places in chosen])
        whole = self[np.concatenate(chosen)]
        parts = zip(*(_split(value, counts) for value in whole.values), strict=True)
        return [Batch(self.rows[at], self.sizes[at], list(values)) for at, values in zip(chosen, parts, strict=True)]


def _split(value: Tensor | Ragged, counts: np.ndarray) -> list[Any]:
    if isinstance(value, Tensor):
        # Copies, because the rounding of a kernel can depend on the alignment of its input.
        split: Any = torch.split_with_sizes_copy  # its type stub says that it returns None
        return list(split(value, counts.tolist()))
    steps = np.diff(value.layout.offsets.numpy()[offsets(counts)])
    return list(map(Ragged, _split(value.values, steps), map(Layout, _split(value.lengths, counts), steps.tolist())))
