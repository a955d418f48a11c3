"""Gives the rows of a distributed frame a form that depends on their values alone.

The files that a cluster writes follow its partitions, which change with its size. They are cut again by the rows and
named by a hash of the values, so the same rows give the same digest, fields and shards, and a run on them resumes.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distseq.data.corpus import Mapper
from distseq.data.nested import offsets
from distseq.data.sources import Piece, Source, limits
from distseq.data.sources.source import Part
from distseq.data.sources.types import is_list, list_lengths
from distseq.storage import Location

Span = tuple[Piece, int, int]  # a piece, and a range of its rows


@dataclass
class Staged(Part):
    name: str
    schema: pa.Schema
    rows: int
    first_row: int
    location: Location

    def tables(self, wanted: pa.Schema) -> Iterator[pa.Table]:
        with self.location.filesystem.open_input_file(self.location.path) as file:
            reader = pq.ParquetFile(file, page_checksum_verification=True)
            for group in range(reader.num_row_groups):
                yield reader.read_row_group(group, wanted.names, use_threads=False)

    def content(self) -> list[bytes]:
        return [self.location.name.encode()]

    def locate(self, row: int) -> str:
        return f"{self.name}, index {self.first_row + row}"


def stage(name: str, written: Source, drafts: Location, folder: Location, mapper: Mapper) -> Source:
    """The rows of `written`, as files in `folder`. They are moved there from `drafts` once whole."""
    count = min(math.ceil(sum(mapper(_decoded_bytes, written.pieces)) / limits.PIECE_BYTES), written.rows)
    firsts = offsets(np.array([piece.rows for piece in written.pieces])).tolist()
    work = []
    for start, stop in pairwise(written.rows * index // count for index in range(count + 1)):
        places = range(np.searchsorted(firsts, start, side="right") - 1, np.searchsorted(firsts, stop))
        work.append((start, [(written.pieces[at], start - firsts[at], stop - firsts[at]) for at in places]))
    return Source.of(name, list(mapper(partial(_rewrite, name, drafts, folder), work)))


def _decoded_bytes(piece: Piece) -> int:
    return sum(int(limits.row_sizes(table).sum()) for table in piece.tables())


def _rewrite(name: str, drafts: Location, folder: Location, work: tuple[int, list[Span]]) -> Staged:
    first_row, spans = work
    schema, draft, hasher, rows = spans[0][0].schema, drafts / f"rows-{first_row}", hashlib.sha256(), 0
    tables = (table for span in spans for table in _rows_of(*span))
    with pq.ParquetWriter(draft.path, schema, draft.filesystem, compression="zstd", write_page_checksum=True) as writer:
        for table in limits.recut(tables, limits.row_sizes, limits.TABLE_BYTES):
            writer.write_table(table, row_group_size=len(table))
            rows += len(table)
            for column in table.columns:
                for values in _values(column.combine_chunks()):
                    hasher.update(values)
    hasher.update(str(schema).encode())
    location = folder / f"{hasher.hexdigest()[:32]}.parquet"
    draft.filesystem.move(draft.path, location.path)
    return Staged(name, schema, rows, first_row, location)


def _rows_of(piece: Piece, start: int, stop: int) -> Iterator[pa.Table]:
    for table in piece.tables():
        yield table[max(start, 0) : stop]
        start, stop = start - len(table), stop - len(table)
        if stop <= 0:
            return


def _values(array: pa.Array) -> Iterator[bytes | pa.Buffer]:
    """Without the padding and the bytes under nulls, which differ between equal arrays."""
    yield np.asarray(array.is_valid()).tobytes()
    if not len(array := array.drop_null()):
        return
    if pa.types.is_map(array.type):
        array = pa.ListArray.from_arrays(array.offsets, array.values)
    if is_list(array.type):
        yield list_lengths(array).tobytes()
        yield from _values(array.flatten())
    elif pa.types.is_struct(array.type):
        yield from (values for child in array.flatten() for values in _values(child))
    elif array.type in (pa.string(), pa.binary()):
        bounds = np.frombuffer(array.buffers()[1], np.int32)[array.offset :][: len(array) + 1]
        yield np.diff(bounds).tobytes()
        yield array.buffers()[2][int(bounds[0]) : int(bounds[-1])]
    else:
        array = array.cast(pa.uint8()) if array.type == pa.bool_() else array
        yield array.buffers()[1].slice(array.offset * array.type.byte_width, len(array) * array.type.byte_width)
