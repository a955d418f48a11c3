"""Decides from all of a column's cells whether it holds numbers, lists or text, and converts it."""

from __future__ import annotations

from enum import IntEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distseq.data.sources.jsonl import first_too_deep, infer_schema, parse_objects
from distseq.data.sources.lines import Numbered, matches
from distseq.data.sources.types import common_type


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


class Census:
    """How many cells of each Kind each column of a file has, and where the first is."""

    def __init__(self, width: int) -> None:
        self.width, self.rows = width, 0
        self.counts = np.zeros((width, len(Kind)), np.int64)
        self._firsts: dict[tuple[int, int], tuple[int, str]] = {}
        self._list_types: dict[int, pa.DataType | None] = {}

    def add(self, records: Numbered) -> np.ndarray:
        """Returns the kinds, [records, width]."""
        flat = records.items.flatten()
        kinds = kinds_of(flat).reshape(len(records), self.width)
        slots = np.arange(self.width) * len(Kind) + kinds
        found = np.bincount(slots.ravel(), minlength=self.counts.size).reshape(self.counts.shape)
        for index, kind in np.argwhere((self.counts == 0) & (found > 0)).tolist():
            row = int((kinds[:, index] == kind).argmax())
            self._firsts[index, kind] = records.numbers[row], flat[row * self.width + index].as_py()[:40]
        self.counts += found
        self.rows += len(records)
        only_lists = self.counts[:, [Kind.LIST, Kind.EMPTY]].sum(1) == self.rows
        for index in np.flatnonzero(only_lists & (found[:, Kind.LIST] > 0)).tolist():
            known, own = self._list_types.get(index, pa.null()), _list_type(flat[index :: self.width])
            self._list_types[index] = None if known is None or own is None else common_type(known, own)
        return kinds

    def first_cell(self, span: range, kinds: list[Kind]) -> tuple[int, str]:
        """The line and the text of the first cell of these kinds."""
        return min(first for (index, kind), first in self._firsts.items() if index in span and kind in kinds)

    def column_type(self, span: range, mark: str | None) -> tuple[pa.DataType, list[Kind], str]:
        """The type of these cells, the kinds that keep it from being numbers, and any advice on those."""
        counts, lists = self.counts[span].sum(0), self._list_types.get(span.start)
        filled, numbers = counts[Kind.INTEGER :].sum(), counts[NUMBERS].sum()
        if filled == 0:
            return pa.null(), [], ""
        if counts[Kind.INTEGER] == filled:
            return pa.int64(), [], ""
        if counts[Kind.LIST] == filled:
            advice = "a list that is not JSON or not like the others; save lists as Parquet or JSONL"
            return (pa.string(), [Kind.LIST], advice) if lists is None else (lists, [], "")
        unread = {".": [Kind.COMMA], ",": [Kind.POINT], None: NUMBERS[1:]}[mark]
        others = [kind for kind in Kind if kind >= Kind.CODE and counts[kind]]
        odd = others or [kind for kind in unread if counts[kind]]
        if numbers and not odd:
            return pa.float64(), [], ""
        if numbers and not others:
            return pa.string(), odd, "whose decimal mark is unclear; pass --decimal comma or --decimal point"
        # Numbers with a few stray cells must not be trained on as if they were tokens.
        has_fractions = numbers > counts[Kind.INTEGER]
        is_stray = 2 * numbers > filled and (has_fractions or others == [Kind.ALMOST] or filled - numbers == 1)
        is_stray = (is_stray and others != [Kind.CODE]) or (has_fractions and others == [Kind.ALMOST])
        return pa.string(), odd, "among numbers; correct the cell" * bool(is_stray)


def parse_numbers(cells: pa.Array, kind: pa.DataType, mark: str | None) -> pa.Array:
    cells = _blank_as_null(cells)
    if pa.types.is_integer(kind):
        return cells.cast(kind)
    if mark == ",":
        cells = pc.replace_substring(pc.replace_substring_regex(cells, f"[.{_SPACES}]", ""), ",", ".")
    return pc.replace_substring(cells, ",", "").cast(kind)


def _list_type(cells: pa.Array) -> pa.DataType | None:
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
