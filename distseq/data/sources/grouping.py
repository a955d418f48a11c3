"""Turns a long table, one row a step, into one row a sequence, without holding it in memory.

Rows are spilled into buckets by a hash of their id, so that each group is whole in one bucket. The groups are
then spilled again by the position of their first row, which gives the order of first appearance.
"""

from __future__ import annotations

import atexit
import hashlib
import json
import math
import shutil
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distseq.data.sources import limits
from distseq.data.sources.source import Part, Piece, Source, find_column, reading
from distseq.data.sources.spill import Spool, by_bucket
from distseq.data.sources.times import TextTimes
from distseq.data.sources.types import lists_of
from distseq.errors import InputError
from distseq.read_options import ReadOptions
from distseq.storage import Location

BUCKET_BYTES = 32 << 20
_TIME_NAMES = {"time", "timestamp", "date", "datetime"}
_POSITION = "\0position"  # of a row in the long table, or of a group's first row


@dataclass
class Groups(Part):
    name: str
    schema: pa.Schema
    rows: int
    location: Location
    id_column: str
    key: str

    def tables(self, wanted: pa.Schema) -> Iterator[pa.Table]:
        with self.location.filesystem.open_input_stream(self.location.path) as stream:
            yield from (pa.Table.from_batches([batch]) for batch in pa.ipc.open_stream(stream))

    def content(self) -> list[bytes]:
        return [f"{self.key}/{self.location.name}".encode()]

    def locate(self, row: int) -> str:
        ids = pa.chunked_array(table[self.id_column].chunk(0) for table in self.tables(self.schema))
        return _at_group(self.name, self.id_column, ids[row])


def grouped(source: Source, options: ReadOptions, scratch: Location | None) -> Source:
    id_column = find_column(str(options.group_by), source.schema.names, source.name)
    time_column = find_column(options.order_by, source.schema.names, source.name) if options.order_by else None
    for name in filter(None, (id_column, time_column)):
        if pa.types.is_nested(kind := source.schema.field(name).type):
            raise InputError(f"{source.name}, column {name!r}: an id or a time must be one value, not {kind}")
    schema = pa.schema((one.name, one.type if one.name == id_column else pa.list_(one.type)) for one in source.schema)
    identity = [id_column, time_column, options.date_order, BUCKET_BYTES, [piece.digest() for piece in source.pieces]]
    key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
    folder = (scratch or _temporary_folder()) / f"groups-{key[:32]}"
    # Every process writes the same files, each whole, and the index last, so there is nothing to lock.
    if (counts := _stored_counts(folder)) is None:
        grouping = _Grouping(source, id_column, time_column, options.date_order)
        try:
            counts = [_store(table, folder / f"{index}.arrows") for index, table in enumerate(grouping.pieces())]
            (folder / "index.json").write(json.dumps(counts).encode())
        except OSError as error:
            raise InputError(f"cannot group {source.name} in {tempfile.gettempdir()} and {folder}: {error}") from None
    parts = [
        Groups(source.name, schema, rows, folder / f"{index}.arrows", id_column, key)
        for index, rows in enumerate(counts)
    ]
    names = dict(zip(schema.names, schema.names, strict=True))
    doubts = {name: doubt for name, doubt in source.doubts.items() if name != id_column}
    return Source(source.name, schema, [Piece(part, schema, names, {}) for part in parts], doubts=doubts)


def unsorted_time_column(groups: Source, date_order: str) -> str | None:
    """A column named like a time that goes back within a group. Only the first table is looked at."""
    for column in groups.schema:
        if column.name.casefold() not in _TIME_NAMES or not pa.types.is_list(column.type):
            continue
        with suppress(InputError, pa.ArrowException):  # it holds no times after all
            for table in islice(groups.tables([column.name]), 1):
                if not _is_sorted(table[column.name].combine_chunks(), TextTimes(column.name, date_order)):
                    return str(column.name)
    return None


def _is_sorted(lists: pa.ListArray, text_times: TextTimes) -> bool:
    is_known = lists.flatten().is_valid()
    times, groups = lists.flatten().filter(is_known), pc.list_parent_indices(lists).filter(is_known)
    if not len(times):
        return True
    if is_text := times.type == pa.string():
        text_times.see(times, str)
        text_times.settle()
    keys = [groups, *(text_times.keys(times) if is_text else [times])]
    return bool((np.asarray(_order(keys)) == np.arange(len(times))).all())


def _order(keys: list[Any]) -> pa.Array:
    """A stable sort, by the first key first."""
    names = [str(index) for index in range(len(keys))]
    return pc.sort_indices(pa.table(keys, names=names), [(name, "ascending") for name in names])


class _Grouping:
    def __init__(self, source: Source, id_column: str, time_column: str | None, date_order: str) -> None:
        self.source, self.id_column, self.time_column = source, id_column, time_column
        is_text = time_column and source.schema.field(time_column).type == pa.string()
        self.text_times = TextTimes(str(time_column), date_order) if is_text else None
        self.largest: Counter[pa.Scalar] = Counter()

    def pieces(self) -> Iterator[pa.Table]:
        with Spool() as groups:
            firsts, sizes = [], []
            for bucket in self._buckets():
                table, group_sizes = self._group(bucket)
                groups.add(table)
                firsts.append(np.array(table[_POSITION]))
                sizes.append(group_sizes)
            positions = np.concatenate(firsts)
            order = np.argsort(positions)
            starts = positions[order[[start for start, _ in limits.cuts(np.concatenate(sizes)[order], BUCKET_BYTES)]]]
            placed = ((table, np.searchsorted(starts, table[_POSITION], side="right")) for table in groups)
            for table in by_bucket(placed, BUCKET_BYTES):
                yield table.sort_by(_POSITION).drop_columns(_POSITION)

    def _buckets(self) -> Iterator[pa.Table]:
        with Spool() as steps:
            position = 0
            for piece in self.source.pieces:
                piece_start = position
                for table in piece.tables():
                    self._check(table, partial(_locate, piece, position - piece_start))
                    steps.add(table.append_column(_POSITION, pa.array(position + np.arange(table.num_rows))))
                    position += table.num_rows
            if self.text_times:
                self.text_times.settle()
            count = math.ceil(steps.nbytes / BUCKET_BYTES)
            yield from by_bucket(((table, _hashes(table[self.id_column]) % count) for table in steps), BUCKET_BYTES)

    def _check(self, table: pa.Table, locate: Callable[[int], str]) -> None:
        for name in filter(None, (self.id_column, self.time_column)):
            missing = pc.is_null(table[name], nan_is_null=True)
            if table[name].type == pa.string():
                missing = pc.equal(table[name], "").fill_null(True)
            if (row := pc.index(missing, True).as_py()) >= 0:
                raise InputError(f"{locate(row)}, column {name!r}: the value is missing, so the row has no place")
        if self.text_times:
            self.text_times.see(table[self.time_column].chunk(0), locate)
        # A huge group must be refused before its bucket is loaded. Each table's largest give a lower bound.
        ids, sizes = self._ids_and_sizes(table)
        for index in np.argsort(-sizes, kind="stable")[:8]:
            self.largest[ids.dictionary[index]] += int(sizes[index])
            self._check_size(ids.dictionary[index], self.largest[ids.dictionary[index]])

    def _check_size(self, group: pa.Scalar, size: int) -> None:
        if size > limits.MAX_ROW_BYTES:
            raise limits.too_long(_at_group(self.source.name, self.id_column, group))

    def _ids_and_sizes(self, steps: pa.Table) -> tuple[pa.DictionaryArray, np.ndarray]:
        ids = pc.dictionary_encode(steps[self.id_column].combine_chunks())
        values = steps.select([name for name in self.source.schema.names if name != self.id_column])
        return ids, np.bincount(np.asarray(ids.indices), limits.row_sizes(values)).astype(np.int64)

    def _group(self, steps: pa.Table) -> tuple[pa.Table, np.ndarray]:
        """The bucket's groups, and the size of each."""
        ids, sizes = self._ids_and_sizes(steps)
        self._check_size(ids.dictionary[sizes.argmax()], sizes.max())
        numbers = np.asarray(ids.indices)
        times = [steps[self.time_column].combine_chunks()] if self.time_column else []
        keys = [numbers, *(self.text_times.keys(times[0]) if self.text_times else times)]
        order = _order(keys)  # a bucket keeps the files' order, which therefore breaks ties
        lengths = np.bincount(numbers)
        columns = {
            name: ids.dictionary
            if name == self.id_column
            else lists_of(steps[name].take(order).combine_chunks(), lengths)
            for name in self.source.schema.names
        }
        firsts = np.minimum.reduceat(np.asarray(steps[_POSITION].take(order)), np.cumsum(lengths) - lengths)
        return pa.table(columns | {_POSITION: firsts}), sizes + 16


def _locate(piece: Piece, first_row: int, row: int) -> str:
    return piece.locate(first_row + row)


def _at_group(name: str, id_column: str, value: pa.Scalar) -> str:
    return f"{name}, the rows with {id_column} {str(value)[:60]!r}"


def _hashes(ids: pa.ChunkedArray) -> np.ndarray:
    if pa.types.is_integer(ids.type):
        return ((np.asarray(ids).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)).astype(np.int64)
    distinct = pc.dictionary_encode(ids.combine_chunks())
    is_bytes = pa.types.is_binary(ids.type) or pa.types.is_fixed_size_binary(ids.type)
    names = distinct.dictionary if is_bytes else distinct.dictionary.cast(pa.string()).cast(pa.binary())
    return np.fromiter(map(zlib.crc32, names.to_pylist()), np.int64)[np.asarray(distinct.indices)]


def _store(table: pa.Table, location: Location) -> int:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
        for start, stop in limits.cuts(limits.row_sizes(table), limits.TABLE_BYTES):
            writer.write_table(table.slice(start, stop - start))
    location.write(sink.getvalue())
    return int(table.num_rows)


def _stored_counts(folder: Location) -> list[int] | None:
    """Each piece's rows, if an earlier run left them all."""
    with reading(str(folder)):
        present = {child.name for child in folder.children()}
        counts = json.loads((folder / "index.json").read()) if "index.json" in present else []
    return counts if counts and all(f"{index}.arrows" in present for index in range(len(counts))) else None


def _temporary_folder() -> Location:
    folder = tempfile.mkdtemp(prefix="distseq-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Location.of(folder)
