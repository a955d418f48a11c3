"""Data that is already in Python: lists, dicts, Arrow tables, pandas frames and Hugging Face datasets."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from distseq.data.sources import limits
from distseq.data.sources.source import Part, Source
from distseq.data.sources.types import common_type, conform, is_list, lists_of, plain_type, with_values
from distseq.errors import InputError

_DATASET_BATCH_ROWS = 10_000
_CONVERSION_FAULTS = (pa.ArrowException, TypeError, ValueError, OverflowError)


class Rows(Part):
    def __init__(self, name: str, table: pa.Table, first_row: int) -> None:
        self.name, self.table, self.first_row = name, table, first_row
        self.schema, self.rows = table.schema, table.num_rows

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling a slice would send the whole table that it was cut from.
        return Rows, (self.name, _compact(self.table), self.first_row)

    def tables(self, wanted: pa.Schema) -> Iterator[pa.Table]:
        yield self.table

    def content(self) -> Iterator[pa.Buffer]:
        return (batch.serialize() for batch in _compact(self.table).to_batches())

    def locate(self, row: int) -> str:
        return f"{self.name}, index {self.first_row + row}"


def memory_source(data: Any) -> Source:
    name = f"the {type(data).__name__}"
    table = _as_table(data, name)
    limits.check_depth(table.schema, name)
    parts = []
    for start, stop in limits.cuts(limits.row_sizes(table), limits.PIECE_BYTES):
        parts.append(Rows(name, table.slice(start, stop - start), start))
    return Source.of(name, parts)


def _compact(table: pa.Table) -> pa.Table:
    """A copy in plain types that holds these rows' values and no others, however they were chunked."""
    columns = [[conform(chunk, plain_type(column.type)) for chunk in column.chunks] for column in table.columns]
    return pa.table([pa.concat_arrays(chunks) for chunks in columns], names=table.column_names)


def is_instance(data: Any, module: str, name: str) -> bool:
    """An object of a library's class can exist only if the library is imported already."""
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def _as_table(data: Any, name: str) -> pa.Table:
    if is_instance(data, "datasets", "DatasetDict"):
        raise InputError(f"{name} holds several splits ({', '.join(data)}); pass one, as in data[{next(iter(data))!r}]")
    if is_instance(data, "datasets", "Dataset"):
        batches = data.with_format("arrow").iter(_DATASET_BATCH_ROWS)  # follows shuffle, select and filter
        # After those each row is a chunk of its own. Other batches stay mapped from their files.
        tables = [one.combine_chunks() if len(one.to_batches()) > 100 else one for one in batches]
        table = pa.concat_tables(tables) if tables else pa.table({})
        return pa.table({key: _label_names(table[key], data.features[key]) for key in table.column_names})
    if is_instance(data, "pandas", "DataFrame"):
        frame = data.reset_index([level for level in data.index.names if level and level not in data.columns])
        return _from_columns(list(frame.items()), name)
    if hasattr(data, "__arrow_c_stream__"):
        return data if isinstance(data, pa.Table) else pa.table(data)
    if isinstance(data, Mapping):
        return _from_columns(list(data.items()), name)
    if isinstance(data, list | tuple):
        for index, row in enumerate(data):
            if not isinstance(row, Mapping):
                raise InputError(f"{name}, index {index}: expected a dict of columns, found {type(row).__name__}")
        keys = dict.fromkeys(key for row in data for key in row)
        return _from_columns([(key, [row.get(key) for row in data]) for key in keys], name)
    raise InputError(
        f"cannot read {name}; pass paths, a list of dicts, a dict of lists, an Arrow table, a data frame or a Dataset"
    )


def _from_columns(columns: list[tuple[Any, Any]], name: str) -> pa.Table:
    arrays: list[pa.Array] = []
    for key, values in columns:
        if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
            raise InputError(f"{name}, column {key!r}: expected a value for each row, found {type(values).__name__}")
        if len(values) != len(columns[0][1]):
            raise InputError(
                f"{name}: column {key!r} has {len(values)} rows, {columns[0][0]!r} has {len(columns[0][1])}"
            )
        try:
            arrays.append(_as_array(values))
        except RecursionError:
            raise limits.too_deep(f"{name}, column {key!r}") from None
        except _CONVERSION_FAULTS as error:
            raise InputError(f"{name}, index {_first_misfit(values)}, column {key!r}: {str(error)[:200]}") from None
    return pa.table(arrays, names=[str(key) for key, _ in columns])


def _as_array(values: Any, depth: int = 0) -> pa.Array:
    """Like `pa.array`, for rows that may be, or hold, tensors and arrays with several axes."""
    if depth > limits.MAX_DEPTH:
        raise RecursionError
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if is_instance(values, "pandas", "Series"):
        return _as_array(values.to_numpy()) if values.dtype == object else pa.array(values)
    values = _from_tensor(values)
    if isinstance(values, np.ndarray) and values.dtype != object:
        if values.ndim == 1:
            return pa.array(values)
        flat = values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])
        return lists_of(_as_array(flat, depth + 1), np.full(len(values), values.shape[1]))
    kinds = set(map(type, values))
    if any(hasattr(kind, "detach") for kind in kinds):
        return _as_array([_from_tensor(value) for value in values], depth)
    if not any(issubclass(kind, list | tuple | np.ndarray) for kind in kinds):
        array = pa.array(values, from_pandas=str in kinds)  # pandas marks missing text with NaN
        if bytes in kinds and str in kinds:
            raise TypeError("text is mixed with bytes")
        return array
    missing = [value is None or (isinstance(value, float) and value != value) for value in values]
    rows = [value for value, is_missing in zip(values, missing, strict=True) if not is_missing]
    for row in rows:
        if not isinstance(row, list | tuple | np.ndarray):
            raise TypeError(f"lists are mixed with {type(row).__name__} values")
    filled = [row for row in rows if len(row)]
    is_numeric = all(isinstance(row, np.ndarray) and row.dtype.kind in "biuf" for row in filled)
    if is_numeric and len({row.shape[1:] for row in filled}) == 1:
        steps: Any = np.concatenate(filled)
    else:
        steps = [step for row in filled for step in row]
    lengths = [0 if is_missing else len(value) for value, is_missing in zip(values, missing, strict=True)]
    return lists_of(_as_array(steps, depth + 1), np.array(lengths), pa.array(missing) if any(missing) else None)


def _from_tensor(value: Any) -> Any:
    if not hasattr(value, "detach"):
        return value
    is_half = value.is_floating_point() and value.element_size() < 4  # numpy has no bfloat16
    return (value.float() if is_half else value).numpy(force=True)[()]


def _first_misfit(values: Sequence[Any]) -> int:
    known = pa.null()
    for index, value in enumerate(values):
        try:
            known = common_type(known, _as_array([value]).type)
        except _CONVERSION_FAULTS:
            return index
        if known is None:
            return index
    return 0


def _label_names(column: Any, feature: Any) -> Any:
    """Class numbers as their names. Hugging Face marks an unknown class with -1."""
    if isinstance(column, pa.ChunkedArray):
        return pa.chunked_array([_label_names(chunk, feature) for chunk in column.chunks]) if len(column) else column
    if is_instance(feature, "datasets", "ClassLabel"):
        numbers = np.asarray(column.fill_null(-1))
        return pa.array(feature.names, pa.string()).take(pa.array(numbers, mask=numbers < 0))
    if is_list(column.type):
        inner = feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)
        return with_values(column, _label_names(column.flatten(), inner))
    return column
