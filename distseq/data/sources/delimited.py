"""CSV and TSV files."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distseq.data.sources import cells
from distseq.data.sources.cells import NUMBERS, Census, Kind
from distseq.data.sources.files import File
from distseq.data.sources.lines import Numbered, TextFile, is_blank, sample_of
from distseq.data.sources.records import find_dialect, records, title_rows
from distseq.data.sources.types import list_lengths, lists_of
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
        self.doubts: dict[str, str] = {}
        self.exact = {name.casefold() for name in options.text_columns}
        if sample := sample_of(records(self.lines(), self.dialect, self.name)):
            self._find_table(sample)
            self._decide_types()

    def tables(self, wanted: pa.Schema) -> Iterator[pa.Table]:
        for block in self._blocks():
            yield pa.table({column.name: self._column(block, column) for column in wanted})

    def row_lines(self) -> Iterator[np.ndarray]:
        return (block.numbers for block in self._blocks())

    def settings(self) -> object:
        return self.dialect, self.first_line, self.spans, self.mark, sorted(self.exact)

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
            return not self.options.columns and (len(grid) > 1 or not is_number.any())
        if (kinds[0, numeric] == Kind.TEXT).any() or not is_number[0, numeric].any():
            return True
        above = [cell.strip() for cell, keep in zip(row, is_number[0], strict=True) if keep]
        if len(above) > 2 and above == [str(number) for number in range(len(above))]:  # as pandas names columns
            raise InputError(f"{self.name} starts with 0, 1, 2, ...: names or values? Pass --header yes or --header no")
        return False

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
            numbers = cells.parse_numbers(text, pa.float64(), self.mark)
            return lists_of(numbers, np.full(len(block), len(span)))
        if column.type == pa.string():
            return text if column.name.casefold() in self.exact else cells.trimmed(text)
        if pa.types.is_list(own):
            return cells.parse_lists(text, own)
        return pa.nulls(len(block)) if own == pa.null() else cells.parse_numbers(text, own, self.mark)

    def _decide_types(self) -> None:
        census = Census(self.width)
        for block in self._blocks():
            last_kinds = census.add(block)[-1]
        self.rows = census.rows
        if not self.rows:
            return
        self._refuse_totals(block.items[-1].as_py(), last_kinds, census.counts, block.numbers[-1])
        self.mark = self._decimal_mark(census.counts)
        self.schema = pa.schema([(name, self._decide_type(name, census)) for name in self.spans])

    def _decide_type(self, name: str, census: Census) -> pa.DataType:
        span = self.spans[name]
        kind, odd, advice = census.column_type(span, self.mark)

        def complaint(advice: str) -> str:
            line, cell = census.first_cell(span, odd or list(Kind))
            return f"{self.at_line(line)}, column {name!r} holds {cell!r}, {advice}"

        if len(span) > 1:
            if kind not in (pa.int64(), pa.float64()):
                raise InputError(complaint(advice or "which is not a number"))
            return pa.list_(pa.float64())
        is_id = name.casefold() == (self.options.group_by or "").casefold()
        if name.casefold() in self.exact or (is_id and kind != pa.int64()):  # ids 1.1 and 1.10 differ
            return pa.string()
        if advice:
            self.doubts[name] = complaint(f"{advice}. If the column is text, pass --text-columns {name}")
        return kind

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
