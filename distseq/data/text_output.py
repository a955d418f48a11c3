"""Renders a table as JSON lines, CSV or TSV. `first_row` is how many rows were written before it."""

from __future__ import annotations

import base64
import csv
import json
import re
from decimal import Decimal
from types import SimpleNamespace
from typing import Any

import pyarrow as pa

from distseq.data.sources.types import with_values
from distseq.strict_json import finite

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?[0-9]*\.?[0-9]+")


def jsonl(table: pa.Table, first_row: int) -> str:
    return "".join(_json(row) + "\n" for row in _rows(table))


def delimited(table: pa.Table, first_row: int, *, delimiter: str) -> str:
    """Lists and structs are JSON in their cells."""
    lines: list[str] = []
    writer = csv.writer(SimpleNamespace(write=lines.append), delimiter=delimiter)
    if first_row == 0:
        writer.writerow(map(_cell, table.column_names))
    writer.writerows(map(_cell, row.values()) for row in _rows(table))
    # With "\n" as its line end, the csv module of Python 3.11 would not quote a "\r" in a cell.
    return "".join(line.removesuffix("\r\n") + "\n" for line in lines)


def _cell(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, str):
        return "'" + value if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value
    return _cell(as_text(value)) if isinstance(value, list | dict | bytes) else value


def as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return _json(value) if isinstance(value, list | dict | None) else str(value)


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_json_value)
    except ValueError:  # JSON has no NaN or infinity
        return _json(finite(value))


def _json_value(value: Any) -> int | float | str:
    if not isinstance(value, Decimal):
        return as_text(value)
    if value == int(value):
        return int(value)
    return float(value) if Decimal(repr(float(value))) == value else str(value)


def _rows(table: pa.Table) -> list[dict[str, Any]]:
    columns = [printable(column.combine_chunks()) for column in table.columns]
    return list(pa.table(columns, names=table.column_names).to_pylist())


def printable(array: pa.Array) -> pa.Array:
    """Times as text, which keeps nanoseconds, and float32 by its own shortest digits: 0.1, not 0.10000000149."""
    if pa.types.is_list(array.type):
        return with_values(array, printable(array.flatten()))
    if pa.types.is_struct(array.type) and array.type.num_fields:
        fields = [printable(field) for field in array.flatten()]
        return pa.StructArray.from_arrays(fields, [field.name for field in array.type], mask=array.is_null())
    if pa.types.is_float32(array.type):
        return array.cast(pa.string()).cast(pa.float64())
    is_time = pa.types.is_timestamp(array.type) or pa.types.is_date(array.type) or pa.types.is_time(array.type)
    return array.cast(pa.string()) if is_time else array
