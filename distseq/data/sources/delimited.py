"""CSV and TSV files."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distseq.data.sources import cells
from distseq.data.sources.cells import NUMBERS, Kind
from distseq.data.sources.files import File
from distseq.data.sources.lines import Numbered, TextFile, is_blank
from distseq.data.sources.records import SAMPLE_ROWS, find_dialect, records, title_rows
from distseq.data.sources.types import common_type, list_lengths, lists_of
from distseq.errors import InputError
from distseq.read_options import ReadOptions

_TOTAL = re.compile(r"\s*(grand )?(totals?|sum):?\s*", re.IGNORECASE)


class Delimited(TextFile):
    all_text = True

    def __init__(self, file: File, options: ReadOptions, usual_delimiter: str = ",") -> None:
        super().__init__(file, options)
        self.dialect = find_dialect(self.filled_lines, usual_delimiter)
        self.schema, self.rows = pa.schema([]), 0
        self.spans: dict[str, range] = {}  # the cells of each column: one, or the several that make a list
        self.marks: dict[str, str] = {}
        self.doubts: dict[str, str] = {}
        self.exact = {name.casefold() for name in options.text_columns}
        if (first := next(records(self.lines(), self.dialect, self.name), None)) is not None:
            self._find_table(first[:SAMPLE_ROWS])
            self._decide_types()

    def tables(self, wanted: pa.Schema) -> Iterator[pa.Table]:
        for block in self._blocks():
            yield pa.table({column.name: self._column(block, column) for column in wanted})

    def row_lines(self) -> Iterator[np.ndarray]:
        return (block.numbers for block in self._blocks())

    def settings(self) -> object:
        return self.dialect, self.first_line, self.spans, self.marks, sorted(self.exact)

    def _find_table(self, sample: Numbered) -> None:
        rows = sample.items.to_pylist()
        top = 0 if self.options.header == "no" else title_rows(rows, sample.numbers)
        has_header = self._is_header(rows[top], rows[top + 1 :])
        if not has_header and any(len(row) >= len(rows[top]) for row in rows[:top]):
            top = 0  # these are rows with empty cells
        self.top_line = int(sample.numbers[top])
        self.first_line = self.top_line + has_header
        # A delimiter at the end of every line makes no column.
        ends = [index + 1 for row in rows[top:] for index, cell in enumerate(row[: len(rows[top])]) if cell.strip()]
        self.width = max(ends)
        titles = rows[top][: self.width] if has_header else [""] * self.width
        names = [(title.strip() or f"column_{number}", 1) for number, title in enumerate(titles, 1)]
        names = [_name_and_count(name) for name in self.options.columns] or names
        bounds = np.cumsum([0, *(count for _, count in names)]).tolist()
        if not self.width <= bounds[-1] <= len(rows[top]):
            raise InputError(
                f"{self.at_line(self.top_line)} has {self.width} columns, but --columns names {bounds[-1]}"
            )
        self.width = bounds[-1]
        for (name, _), (start, stop) in zip(names, pairwise(bounds), strict=True):
            if name in self.spans:
                raise InputError(f"{self.at_line(self.top_line)}: two columns are named {name!r}; see --header")
            self.spans[name] = range(start, stop)

    def _is_header(self, row: list[str], below: list[list[str]]) -> bool:
        """A header has names, not numbers, above the columns of numbers."""
        if self.options.header != "auto":
            return self.options.header == "yes"
        if [cell.strip().casefold() for cell in row] == [name.casefold() for name in self.options.columns]:
            return True
        grid = [row, *(other for other in below if len(other) == len(row))]
        kinds = cells.kinds_of(pa.array(grid).values).reshape(len(grid), len(row))
        is_number = np.isin(kinds, NUMBERS)
        numeric = is_number[1:].any(0) & (is_number | (kinds == Kind.EMPTY))[1:].all(0)
        if not numeric.any():
            return not self.options.columns
        above = [cell.strip() for cell, keep in zip(row, numeric, strict=True) if keep]
        is_numbered = len(above) > 2 and above == [str(number) for number in range(len(above))]  # as pandas names them
        return is_numbered or bool((kinds[0, numeric] == Kind.TEXT).any()) or not is_number[0, numeric].any()

    def _blocks(self) -> Iterator[Numbered]:
        """The table's records, each of `width` cells."""
        for block in records(self.lines(), self.dialect, self.name):
            if block.numbers[0] < self.first_line:
                block = block[block.numbers >= self.first_line]
            widths = list_lengths(block.items)
            if (widths != self.width).any():
                is_bad = widths < self.width
                extra = pc.list_slice(block.items, self.width, widths.max() + self.width + 1)
                is_bad[np.asarray(pc.list_parent_indices(extra))[~is_blank(extra.values)]] = True
                for row in np.flatnonzero(is_bad)[:1]:
                    text = self.dialect.delimiter.join(block.items[row].as_py())
                    raise InputError(
                        f"{self.at_line(block.numbers[row])}: expected {self.width} columns as on line "
                        f"{self.top_line}, found {widths[row]} in {text[:60]!r}"
                    )
                block = Numbered(pc.list_slice(block.items, 0, self.width), block.numbers)
            if len(block):
                yield block

    def _cells(self, block: Numbered, span: range) -> pa.Array:
        return block.items.flatten().take((np.arange(len(block))[:, None] * self.width + np.array(span)).ravel())

    def _column(self, block: Numbered, column: pa.Field) -> pa.Array:
        span, own = self.spans[column.name], self.schema.field(column.name).type
        text = self._cells(block, span)
        if len(span) > 1:
            numbers = cells.parse_numbers(text, pa.float64(), self.marks[column.name])
            return lists_of(numbers, np.full(len(block), len(span)))
        if column.type == pa.string():
            return text if column.name.casefold() in self.exact else cells.trimmed(text)
        if pa.types.is_list(own):
            return cells.parse_lists(text, own)
        return pa.nulls(len(block)) if own == pa.null() else cells.parse_numbers(text, own, self.marks[column.name])

    def _decide_types(self) -> None:
        counts = np.zeros((self.width, len(Kind)), np.int64)
        examples: dict[tuple[int, int], tuple[int, str]] = {}  # the first line and cell of each column and kind
        list_types: dict[int, pa.DataType | None] = {}
        for block in self._blocks():
            flat = block.items.flatten()
            kinds = cells.kinds_of(flat).reshape(len(block), self.width)
            found = np.bincount((np.arange(self.width) * len(Kind) + kinds).ravel(), minlength=counts.size)
            for index, kind in np.argwhere((counts == 0) & (found.reshape(counts.shape) > 0)).tolist():
                row = int((kinds[:, index] == kind).argmax())
                examples[index, kind] = block.numbers[row], flat[row * self.width + index].as_py()[:40]
            counts += found.reshape(counts.shape)
            self.rows += len(block)
            for index in np.flatnonzero(counts[:, Kind.LIST]).tolist():
                if (known := list_types.get(index, pa.null())) is not None:
                    only_lists = counts[index, [Kind.LIST, Kind.EMPTY]].sum() == self.rows
                    own = cells.list_type(self._cells(block, range(index, index + 1))) if only_lists else None
                    list_types[index] = None if own is None else common_type(known, own)
        if not self.rows:
            return
        self._refuse_totals(block.items[-1].as_py(), kinds[-1], counts, block.numbers[-1])
        mark = self._decimal_mark(counts)
        types = {}
        for name, span in self.spans.items():
            total = counts[span].sum(0)
            types[name], odd, advice = _column_type(total, mark, list_types.get(span.start))
            self.marks[name] = mark or "."
            is_id = name.casefold() == (self.options.group_by or "").casefold()
            if name.casefold() in self.exact or (is_id and types[name] != pa.int64()):  # ids 1.1 and 1.10 differ
                types[name], advice = pa.string(), ""
            if len(span) > 1 and types[name] not in (pa.int64(), pa.float64()):
                odd = odd or [kind for kind in Kind if total[kind]]
                advice = advice or "which is not a number"
            if advice:
                line, cell = min(examples[key] for index in span for kind in odd if (key := (index, kind)) in examples)
                self.doubts[name] = f"{self.at_line(line)}, column {name!r} holds {cell!r}, {advice}"
                if len(span) > 1:
                    raise InputError(self.doubts[name])
                self.doubts[name] += f". If the column is text, pass --text-columns {name}"
            if len(span) > 1:
                types[name] = pa.list_(pa.float64())
        self.schema = pa.schema(types)

    def _decimal_mark(self, counts: np.ndarray) -> str | None:
        """One mark holds for a whole file. None if the file does not show which."""
        if self.options.decimal != "auto":
            return "." if self.options.decimal == "point" else ","
        numeric = counts[counts[:, NUMBERS].sum(1) > counts[:, Kind.CODE :].sum(1)].sum(0)
        if numeric[Kind.COMMA] > numeric[Kind.POINT] and self.dialect.delimiter == ";":
            return ","
        only_points = numeric[Kind.POINT_OR_THOUSANDS] and not numeric[[Kind.COMMA, Kind.COMMA_OR_THOUSANDS]].any()
        return "." if numeric[Kind.POINT] or only_points else None

    def _refuse_totals(self, last: list[str], kinds: np.ndarray, counts: np.ndarray, line: int) -> None:
        labels = np.flatnonzero(~np.isin(kinds, [Kind.EMPTY, *NUMBERS]))
        if len(labels) == 1 and _TOTAL.fullmatch(last[labels[0]]) and np.isin(kinds, NUMBERS).any():
            is_only_gap = ((kinds == Kind.EMPTY) & (counts[:, Kind.EMPTY] == 1)).any()
            if is_only_gap or counts[labels[0], NUMBERS].sum() == self.rows - 1:
                raise InputError(f"{self.at_line(line)} is a row of totals, not data; delete it")


def _name_and_count(given: str) -> tuple[str, int]:
    found = re.fullmatch(r"(.+):([1-9][0-9]{0,8})", given)
    return (found[1], int(found[2])) if found else (given, 1)


def _column_type(
    counts: np.ndarray, mark: str | None, lists: pa.DataType | None
) -> tuple[pa.DataType, list[Kind], str]:
    """The type for these counts of each Kind, the kinds that keep it from being numbers, and any advice on those."""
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
