"""Holds more rows than fit in memory, and hands them back a bucket at a time."""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa


class Spool:
    """Tables of one schema in a temporary file. It has no name, so even a killed process leaves nothing behind."""

    def __enter__(self) -> Spool:
        self._file = tempfile.TemporaryFile()
        self._offsets = [0]
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def __iter__(self) -> Iterator[pa.Table]:
        return map(self.get, range(len(self._offsets) - 1))

    @property
    def nbytes(self) -> int:
        return self._offsets[-1]

    def add(self, table: pa.Table) -> range:
        """Returns the indexes under which `get` finds the table's chunks."""
        self._schema, first = table.schema, len(self._offsets) - 1
        self._file.seek(self.nbytes)
        for batch in table.to_batches():
            self._offsets.append(self.nbytes + self._file.write(batch.serialize()))
        return range(first, len(self._offsets) - 1)

    def get(self, index: int) -> pa.Table:
        self._file.seek(self._offsets[index])
        message = pa.py_buffer(self._file.read(self._offsets[index + 1] - self._offsets[index]))
        return pa.Table.from_batches([pa.ipc.read_record_batch(message, self._schema)])


def by_bucket(labelled: Iterable[tuple[pa.Table, np.ndarray]], memory_bytes: int) -> Iterator[pa.Table]:
    """Given tables and each row's bucket, yields each bucket's rows in their order, the lowest bucket first."""
    with Spool() as spool:
        runs: dict[int, list[int]] = defaultdict(list)
        for table, buckets in _gathered(labelled, memory_bytes):
            order = np.argsort(buckets, kind="stable")
            names, starts = np.unique(buckets[order], return_index=True)
            for bucket, rows in zip(names.tolist(), np.split(order, starts[1:]), strict=True):
                runs[bucket] += spool.add(table.take(rows))
        for bucket in sorted(runs):
            yield pa.concat_tables(map(spool.get, runs[bucket]))


def _gathered(
    labelled: Iterable[tuple[pa.Table, np.ndarray]], memory_bytes: int
) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Joins small tables, so that each bucket is written in few runs."""
    tables, buckets, size = [], [], 0
    for table, labels in labelled:
        tables.append(table)
        buckets.append(labels)
        size += table.nbytes
        if size >= memory_bytes:
            yield pa.concat_tables(tables).combine_chunks(), np.concatenate(buckets)
            tables, buckets, size = [], [], 0
    if tables:
        yield pa.concat_tables(tables).combine_chunks(), np.concatenate(buckets)
