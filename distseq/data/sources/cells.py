"""Decides from all of a column's cells whether it holds numbers, lists or text, and converts it."""

from __future__ import annotations

from enum import IntEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distseq.data.sources.jsonl import first_too_deep, infer_schema, parse_objects
from distseq.data.sources.lines import matches


class Kind(IntEnum):
    EMPTY = 0
    INTEGER = 1
    POINT_OR_THOUSANDS = 2  # 1.234
    COMMA_OR_THOUSANDS = 3  # 1,234
    POINT = 4
    COMMA = 5
    NOT_FINITE = 6
    CODE = 7  # 007, or more digits than an integer holds
    ALMOST = 8  # a marker for a missing number, or a spelling that we do not read
    LIST = 9
    TEXT = 10


_WHOLE = r"(0|[1-9]\d*)"  # a leading zero makes a code, not a number
_EXPONENT = r"[eE][+-]?\d{1,3}"
_SPACES = r" \x{a0}\x{202f}"
_PATTERNS = {
    Kind.EMPTY: "",
    Kind.INTEGER: r"-?(0|[1-9]\d{0,17}|[1-8]\d{18})",
    Kind.POINT_OR_THOUSANDS: r"[+-]?[1-9]\d{0,2}\.\d{3}",
    Kind.COMMA_OR_THOUSANDS: r"[+-]?[1-9]\d{0,2},\d{3}",
    Kind.POINT: rf"[+-]?(({_WHOLE}\.\d*|\.\d+)({_EXPONENT})?|{_WHOLE}{_EXPONENT}|[1-9]\d{{0,2}}(,\d{{3}})+\.\d+)",
    Kind.COMMA: rf"[+-]?({_WHOLE},\d+({_EXPONENT})?|[1-9]\d{{0,2}}([.{_SPACES}]\d{{3}})+,\d+)",
    Kind.NOT_FINITE: r"(?i:nan|[+-]?inf(inity)?)",
    Kind.CODE: r"\d+",
    Kind.ALMOST: rf"(?i:na|n/a|null|none|\\N|[?.-]|#[a-z/0]+[!?]?|[(+\x{{2212}}$€£-]*[\p{{Nd}}.,'{_SPACES}]+[)%€-]?)",
    Kind.LIST: r"\[.*\]",
}
NUMBERS = [Kind.INTEGER, Kind.POINT_OR_THOUSANDS, Kind.COMMA_OR_THOUSANDS, Kind.POINT, Kind.COMMA]


def kinds_of(cells: pa.Array) -> np.ndarray:
    """Each cell's Kind. A pattern is tried only on the cells that no earlier one matched."""
    kinds = np.full(len(cells), Kind.TEXT, np.int8)
    places, cells = np.arange(len(cells)), pc.ascii_trim_whitespace(cells)
    for kind, pattern in _PATTERNS.items():
        if (found := matches(cells, f"^({pattern})$")).any():
            kinds[places[found]] = kind
            places, cells = places[~found], cells.filter(~found)
    return kinds


def parse_numbers(cells: pa.Array, kind: pa.DataType, mark: str) -> pa.Array:
    cells = _blank_as_null(cells)
    if pa.types.is_integer(kind):
        return cells.cast(kind)
    if mark == ",":
        cells = pc.replace_substring(pc.replace_substring_regex(cells, f"[.{_SPACES}]", ""), ",", ".")
    return pc.replace_substring(cells, ",", "").cast(kind)


def list_type(cells: pa.Array) -> pa.DataType | None:
    """The type of cells that hold JSON arrays, if they all do."""
    try:
        return infer_schema(_as_objects(cells)).field(0).type if first_too_deep(cells) is None else None
    except pa.ArrowException:
        return None


def parse_lists(cells: pa.Array, kind: pa.DataType) -> pa.ChunkedArray:
    return parse_objects(_as_objects(cells), pa.schema([("cell", kind)]))["cell"]


def trimmed(cells: pa.Array) -> pa.Array:
    """Without spaces around the text. A cell of nothing but spaces is kept: it may be a token."""
    return pc.coalesce(_blank_as_null(cells), cells)


def _blank_as_null(cells: pa.Array) -> pa.Array:
    cells = pc.ascii_trim_whitespace(cells)
    return pc.if_else(pc.equal(cells, ""), pa.scalar(None, pa.string()), cells)


def _as_objects(cells: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise('{"cell":', _blank_as_null(cells).fill_null("null"), "}", "")
