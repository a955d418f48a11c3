"""Bounds on nesting and on the size of rows, tables and pieces."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distseq.data.sources.types import is_list, is_spark_vector
from distseq.errors import InputError

MAX_DEPTH = 16
MAX_JSON_KEYS = 10_000
MAX_ROW_BYTES = 64 << 20
TABLE_BYTES = 4 << 20
PIECE_BYTES = 64 << 20


def too_long(where: str) -> InputError:
    return InputError(f"{where}: the row is over the limit of {MAX_ROW_BYTES >> 20} MiB; split it into shorter ones")


def too_deep(where: str) -> InputError:
    return InputError(f"{where}: values are nested deeper than the limit of {MAX_DEPTH} levels")


def check_depth(schema: pa.Schema, name: str) -> None:
    for column in schema:
        level = [column.type]
        for _ in range(MAX_DEPTH + 1):
            level = [outer.field(index).type for outer in level for index in range(outer.num_fields)]
        if level:
            raise too_deep(f"{name}, column {column.name!r}")


def row_sizes(table: pa.Table) -> np.ndarray:
    """About how many bytes each row takes once decoded. It follows from the values, not from their chunks."""
    sizes = np.zeros(table.num_rows, np.int64)
    for column in table.columns if table.num_rows else ():
        sizes += np.concatenate([_value_sizes(chunk) for chunk in column.chunks])
    return sizes


def cuts(sizes: np.ndarray, budget: int) -> Iterator[tuple[int, int]]:
    """(start, stop) of consecutive runs that each fit the budget, or hold one item."""
    totals = np.cumsum(sizes)
    start = 0
    while start < len(sizes):
        stop = max(start + 1, int(np.searchsorted(totals, totals[start] - sizes[start] + budget, side="right")))
        yield start, stop
        start = stop


def recut(tables: Iterable[pa.Table], sizes: Callable[[pa.Table], np.ndarray], budget: int) -> Iterator[pa.Table]:
    """Tables of about `budget`, cut by the rows' sizes alone and not by how they happened to be batched."""
    held: list[pa.Table] = []
    position = 0
    for table in filter(len, tables):
        ends = position + sizes(table).cumsum()
        start = 0
        for last in np.flatnonzero(np.diff(ends // budget, prepend=position // budget)).tolist():
            yield pa.concat_tables([*held, table[start : last + 1]])
            held, start = [], last + 1
        if start < len(table):
            held.append(table[start:])
        position = int(ends[-1])
    if held:
        yield pa.concat_tables(held)


def _value_sizes(array: pa.Array) -> np.ndarray:
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _value_sizes(array.storage)
    if pa.types.is_dictionary(kind):
        return _counts(pa.array(_value_sizes(array.dictionary)).take(array.indices))
    if pa.types.is_map(kind):
        return _value_sizes(pa.ListArray.from_arrays(array.offsets, array.values))
    if is_list(kind):
        lengths = _counts(pc.list_value_length(array))
        if pa.types.is_primitive(kind.value_type):
            return 4 + 8 * lengths
        totals = np.concatenate([[0], np.cumsum(_value_sizes(array.flatten()))])
        return 4 + np.diff(totals[np.cumsum(lengths)], prepend=0)
    if pa.types.is_struct(kind):
        dense = 8 * _counts(array.field("size")) if is_spark_vector(kind) else np.zeros(len(array), np.int64)
        return sum(map(_value_sizes, array.flatten()), start=dense)
    if kind in (pa.string_view(), pa.binary_view()):
        return _value_sizes(array.cast(pa.large_binary()))
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return 4 + _counts(pc.binary_length(array))
    return np.full(len(array), 8, np.int64)


def _counts(array: pa.Array) -> np.ndarray:
    return np.asarray(array.fill_null(0), np.int64)
