"""Parquet and Arrow files."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distseq.data.sources import limits
from distseq.data.sources.files import File
from distseq.data.sources.source import Part
from distseq.read_options import ReadOptions

# Dictionary encoding hides how large rows are, so a batch is bounded in rows as well.
_MAX_BATCH_ROWS = 16_384


@dataclass
class RowGroups(Part):
    file: File
    name: str
    schema: pa.Schema
    groups: range
    first_row: int
    rows: int
    batch_rows: int
    span: tuple[int, int | None]  # the file's bytes that belong to these row groups

    def tables(self, wanted: pa.Schema) -> Iterator[pa.Table]:
        with self.file.seekable() as file:
            reader = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
            for group in self.groups:
                for batch in reader.iter_batches(self.batch_rows, [group], wanted.names, use_threads=False):
                    yield pa.Table.from_batches([batch])

    def content(self) -> Iterator[bytes]:
        yield str([(column.name, column.type) for column in self.schema]).encode()
        yield from self.file.stored_bytes(*self.span)

    def locate(self, row: int) -> str:
        return super().locate(self.first_row + row)


def read_parquet(file: File, options: ReadOptions) -> list[Part]:
    with file.seekable() as opened:
        reader = pq.ParquetFile(opened, pre_buffer=True)
        schema, metadata = reader.schema_arrow.remove_metadata(), reader.metadata
    # Asking for damaged column metadata aborts the process inside pyarrow, whereas planning a read raises OSError.
    with suppress(pa.ArrowInvalid):  # the file is closed, so the read ends once it is planned
        next(reader.iter_batches(use_threads=False), None)
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    chunks = [[group.column(index) for index in range(group.num_columns)] for group in groups]
    rows = np.array([group.num_rows for group in groups], np.int64)  # the footer's own total can be wrong
    sizes = np.array([sum(one.total_uncompressed_size + 8 * one.num_values for one in group) for group in chunks])
    starts = [min((one.dictionary_page_offset or one.data_page_offset for one in group), default=0) for group in chunks]
    can_cut = not file.compression and starts == sorted(starts)
    parts: list[Part] = []
    for start, stop in limits.cuts(sizes, limits.PIECE_BYTES if can_cut else sizes.sum()):
        widest = max(1, (sizes[start:stop] // np.maximum(rows[start:stop], 1))[rows[start:stop] > 0].max(initial=0))
        batch_rows = int(np.clip(limits.TABLE_BYTES // widest, 1, _MAX_BATCH_ROWS))
        span = (starts[start] if start else 0, starts[stop] if stop < len(groups) else None)
        first_row, count = int(rows[:start].sum()), int(rows[start:stop].sum())
        parts.append(RowGroups(file, file.name, schema, range(start, stop), first_row, count, batch_rows, span))
    return parts


class ArrowFile(Part):
    """Arrow's file format (Feather) or its stream format, which Hugging Face writes under the same extension."""

    def __init__(self, file: File) -> None:
        self.file, self.name = file, file.name
        self.schema, self.rows = pa.schema([]), 0
        for table in self.tables(self.schema):
            self.schema, self.rows = table.schema.remove_metadata(), self.rows + table.num_rows

    def tables(self, wanted: pa.Schema) -> Iterator[pa.Table]:
        with self.file.seekable() as file:
            is_stream = file.read(6) != b"ARROW1"
            file.seek(0)
            reader = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
            for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
                batch.validate(full=True)  # Arrow trusts a file's offsets, and crashes on damaged ones
                yield pa.Table.from_batches([batch])

    def content(self) -> Iterator[bytes]:
        return self.file.stored_bytes()


def read_arrow(file: File, options: ReadOptions) -> list[Part]:
    return [ArrowFile(file)]
