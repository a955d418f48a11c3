"""What a field needs to know about a column, gathered piece by piece in bounded memory."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distseq.data.corpus import Corpus, over_tables, renamed
from distseq.data.fields import Field, Floats
from distseq.data.sources import Piece
from distseq.errors import InputError


@dataclass(frozen=True)
class Statistics:
    depth: int
    lists: int  # how many innermost lists
    values: int
    counts: pa.Table | None = None  # of each distinct value, for symbols and ids
    mean: np.ndarray | None = None  # of each feature, for floats
    squares: np.ndarray | None = None  # summed squared distances from the mean

    def __add__(self, other: Statistics) -> Statistics:
        depth, lists, values = max(self.depth, other.depth), self.lists + other.lists, self.values + other.values
        if self.mean is None or other.mean is None:
            both = pa.concat_tables([self.counts, other.counts])
            summed = both.group_by("values", use_threads=False).aggregate([("counts", "sum")])
            return Statistics(
                depth, lists, values, pa.table({"values": summed["values"], "counts": summed["counts_sum"]})
            )
        # Pairwise update: plain sums of squares lose all precision on large values such as timestamps.
        shift, share = other.mean - self.mean, other.values / max(values, 1)
        squares = self.squares + other.squares + shift**2 * self.values * share  # type: ignore[operator]
        return Statistics(depth, lists, values, None, self.mean + shift * share, squares)


def gather_statistics(field: Field, corpus: Corpus) -> Statistics:
    of_piece = partial(_of_piece, field, corpus.real_names(field.columns))
    parts = filter(None, corpus.map(of_piece, corpus.source.pieces))
    if (first := next(parts, None)) is None:
        raise InputError(f"{corpus.source.name} has no rows")
    total: Statistics = reduce(Statistics.__add__, parts, first)
    return total


def _of_piece(field: Field, names: dict[str, str], piece: Piece) -> Statistics | None:
    parts = over_tables(lambda table: _of_table(field, renamed(table, names)), piece, names.values())
    first = next(parts, None)
    return first and reduce(Statistics.__add__, parts, first)


def _of_table(field: Field, table: pa.Table) -> Statistics:
    values = field.read(table)
    sizes = values.depth, len(values.lengths[-1]) if values.depth else 0, len(values.leaves)
    if not isinstance(field, Floats):
        return Statistics(*sizes, pa.Table.from_struct_array(pc.value_counts(values.leaves)))
    matrix = field.matrix(values)
    mean = matrix.sum(0) / max(len(matrix), 1)
    return Statistics(*sizes, None, mean, ((matrix - mean) ** 2).sum(0))
