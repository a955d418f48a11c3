"""Splits a CSV or TSV file into records of cells, and finds where its table starts."""

from __future__ import annotations

import csv
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import multimode

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distseq.data.sources import limits
from distseq.data.sources.lines import Numbered, is_blank, matches, sample_of
from distseq.data.sources.types import list_lengths
from distseq.errors import InputError

_DELIMITERS = "\t;,|"  # on a tie, the one that is rarer in values wins
_BADLY_QUOTED_CELL = r'(^|\t)"([^"\t]|"")*(\t|$|"[^"\t])'


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool = True
    padded: bool = False  # a space follows each delimiter


def find_dialect(lines: Callable[[], Iterator[Numbered]], usual: str) -> Dialect:
    """The delimiter is the one that gives the first of these non-blank lines the most even width."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.MAX_ROW_BYTES))
    sample = first.items.to_pylist() if (first := sample_of(lines())) else []

    def evenness(delimiter: str) -> float:
        widths = Counter(map(len, csv.reader(sample, delimiter=delimiter, skipinitialspace=True)))
        width = max(widths, key=lambda width: (widths[width] + (width > 1), width), default=1)
        share = widths[width] / widths.total() if width > 1 else 0
        return share if share == 1 or delimiter == usual or (usual == "," and share >= 0.5) else 0

    delimiter = max(_DELIMITERS, key=evenness)
    delimiter = delimiter if evenness(delimiter) else usual
    padded = all(delimiter + " " in line for line in sample)
    return Dialect(delimiter, delimiter != "\t" or not _has_bare_quotes(lines()), padded)


def records(blocks: Iterator[Numbered], dialect: Dialect, name: str) -> Iterator[Numbered]:
    """Blocks of records, each a list of cells. Records with nothing in any cell are left out."""
    for block in blocks:
        if dialect.quoted and pc.any(pc.match_substring(block.items, '"')).as_py():
            parsed = _quoted_records(block, blocks, dialect, name)
        else:
            parsed = iter([Numbered(pc.split_pattern(block.items, dialect.delimiter), block.numbers)])
        for rows in parsed:
            owners = np.asarray(pc.list_parent_indices(rows.items))[~is_blank(rows.items.values)]
            filled = np.bincount(owners, minlength=len(rows)) > 0
            if filled.any():
                yield rows if filled.all() else rows[filled]


def title_rows(rows: list[list[str]], numbers: np.ndarray) -> int:
    """How many of the first records are a title or export details: a cell or two above a wider table."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    width = max(multimode(filled))
    count = 0
    while filled[count] <= 2 and filled[count] < width and rows[count][0].strip():
        count += 1
    if count == 0:
        return 0
    stands_apart = numbers[count] > numbers[count - 1] + 1
    is_narrow = all(
        cells < width - 1 or len(row) == 1 or row[0] == "sep=" for row, cells in zip(rows[:count], filled, strict=False)
    )
    return count if stands_apart or is_narrow else 0


def _has_bare_quotes(blocks: Iterator[Numbered]) -> bool:
    """Half of all TSV files quote nothing. Such a file has a quote that opens no whole cell, and no ragged line."""
    widths: set[int] = set()
    found = False
    for lines in (block.items for block in blocks):
        widths.update(np.unique(list_lengths(pc.split_pattern(lines, "\t"))))
        found = found or bool(matches(lines, _BADLY_QUOTED_CELL).any())
    return found and len(widths) == 1


def _quoted_records(block: Numbered, blocks: Iterator[Numbered], dialect: Dialect, name: str) -> Iterator[Numbered]:
    """Parses `block`, and takes more from `blocks` until one ends where a record does."""
    pending = deque(block.items.to_pylist())
    first_line = start = int(block.numbers[0])
    size = size_at_start = 0

    def feed() -> Iterator[str]:
        nonlocal size
        while pending or (more := next(blocks, None)) is not None:
            if not pending and more is not None:
                pending.extend(more.items.to_pylist())
            size += len(pending[0]) + 1
            if size - size_at_start > limits.MAX_ROW_BYTES:
                raise limits.too_long(f"{name}, line {start} (is a quote left open?)")
            yield pending.popleft() + "\n"

    reader = csv.reader(feed(), delimiter=dialect.delimiter, skipinitialspace=dialect.padded, strict=True)
    while pending:
        rows, numbers, stop = [], [], size + limits.TABLE_BYTES
        while pending and size < stop:
            start, size_at_start = first_line + reader.line_num, size
            try:
                rows.append(next(reader))
            except csv.Error as error:
                raise InputError(
                    f"{name}, line {start}: bad quoting ({error}); is the file cut short, or a quote not doubled?"
                ) from None
            numbers.append(start)
        yield Numbered(pa.array(rows, pa.list_(pa.string())), np.array(numbers))
