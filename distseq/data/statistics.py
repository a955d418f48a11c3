"""What a field needs to know about a column, gathered piece by piece in bounded memory."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distseq.data.corpus import Corpus, check_unchanged, over_tables, renamed
from distseq.data.fields import Field, Floats, Labels
from distseq.data.nested import offsets
from distseq.data.sources import Piece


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
            counts = pa.concat_tables([self.counts, other.counts])
            both = Statistics(depth, lists, values, counts)
            # Summed only when the table has doubled, or a large vocabulary would be hashed again for every table.
            return both.summed() if len(counts) > 2 * max(map(len, counts["values"].chunks), default=0) else both
        # Pairwise update: plain sums of squares lose all precision on large values such as timestamps.
        shift, share = other.mean - self.mean, other.values / max(values, 1)
        squares = self.squares + other.squares + shift**2 * self.values * share  # type: ignore[operator]
        return Statistics(depth, lists, values, None, self.mean + shift * share, squares)

    def summed(self) -> Statistics:
        """With each distinct value once in `counts`."""
        if self.counts is None:
            return self
        codes = self.counts["values"].combine_chunks().dictionary_encode()  # Arrow's group_by is several times slower
        sums = np.bincount(np.asarray(codes.indices), np.asarray(self.counts["counts"])).astype(np.int64)
        return replace(self, counts=pa.table({"values": codes.dictionary, "counts": sums}))


def gather_statistics(field: Field, corpus: Corpus) -> Statistics:
    of_piece = partial(_of_piece, field, corpus.real_names(field.columns))
    return _total(corpus.map(of_piece, list(zip(corpus.source.pieces, corpus.digests, strict=True))))


def gather_transitions(labels: Labels, corpus: Corpus) -> list[list[int]]:
    of_piece = partial(_transitions, labels, corpus.real_names(labels.columns))
    return sorted(map(list, set().union(*corpus.map(of_piece, corpus.source.pieces))))


def _transitions(labels: Labels, names: dict[str, str], piece: Piece) -> set[tuple[int, int]]:
    found: set[tuple[int, int]] = set()
    for values in over_tables(lambda table: labels.encode(renamed(table, names)), piece, names.values()):
        ids = np.insert(np.asarray(values.leaves, np.int64), offsets(values.lengths[-1]), len(labels))
        pairs = (ids[:-1] * (len(labels) + 1) + ids[1:])[(ids[:-1] >= 0) & (ids[1:] >= 0)]
        found.update(divmod(pair, len(labels) + 1) for pair in np.unique(pairs).tolist())
    return found


def _of_piece(field: Field, names: dict[str, str], work: tuple[Piece, str]) -> Statistics:
    piece, digest = work
    total = _total(over_tables(lambda table: _of_table(field, renamed(table, names)), piece, names.values()))
    check_unchanged(piece, digest)
    return total


def _total(parts: Iterable[Statistics]) -> Statistics:
    return reduce(Statistics.__add__, parts).summed()


def _of_table(field: Field, table: pa.Table) -> Statistics:
    values = field.read(table)
    sizes = values.depth, len(values.lengths[-1]) if values.depth else 0, len(values.leaves)
    if not isinstance(field, Floats):
        return Statistics(*sizes, pa.Table.from_struct_array(pc.value_counts(values.leaves)))
    matrix = field.matrix(values)
    mean = matrix.sum(0) / max(len(matrix), 1)
    return Statistics(*sizes, None, mean, ((matrix - mean) ** 2).sum(0))
