"""Text files as blocks of numbered lines, which every text format is parsed from."""

from __future__ import annotations

import io
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distseq.data.sources import limits
from distseq.data.sources.files import File
from distseq.data.sources.source import Part
from distseq.errors import InputError
from distseq.read_options import ReadOptions

BLOCK_CHARACTERS = 1 << 20
SAMPLE_ROWS = 500


@dataclass(frozen=True)
class Numbered:
    """Lines, or records parsed from them, with the number of the line on which each starts."""

    items: pa.Array
    numbers: np.ndarray

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, keep: np.ndarray | slice) -> Numbered:
        return Numbered(self.items[keep] if isinstance(keep, slice) else self.items.filter(keep), self.numbers[keep])


def concatenated(blocks: list[Numbered]) -> Numbered:
    return Numbered(pa.concat_arrays([one.items for one in blocks]), np.concatenate([one.numbers for one in blocks]))


def sample_of(blocks: Iterator[Numbered]) -> Numbered | None:
    """The first lines or records, from which a file's layout is told."""
    taken: list[Numbered] = []
    for block in blocks:
        taken.append(block)
        if sum(map(len, taken)) >= SAMPLE_ROWS or sum(one.items.nbytes for one in taken) > limits.TABLE_BYTES:
            break
    return concatenated(taken)[:SAMPLE_ROWS] if taken else None


def is_blank(strings: pa.Array) -> np.ndarray:
    return np.asarray(pc.or_(pc.equal(strings, ""), pc.ascii_is_space(strings)))


def matches(strings: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(strings, pattern))


def joined(strings: pa.Array, separator: str = "\n") -> pa.Buffer:
    return pc.binary_join(pa.ListArray.from_arrays([0, len(strings)], strings), separator)[0].as_buffer()


def read_lines(file: File, encoding: str) -> Iterator[Numbered]:
    """Blocks of whole lines, without their ends or a byte-order mark."""
    number = 1
    with file.stream() as stream:
        # Undecodable bytes pass as surrogates, so that they can be reported with their line.
        reader = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
        try:
            while text := reader.read(BLOCK_CHARACTERS):
                rest = reader.readline(limits.MAX_ROW_BYTES)
                if len(rest) == limits.MAX_ROW_BYTES:
                    raise limits.too_long(f"{file.name}, line {number + text.count(chr(10))}")
                text = (text.removeprefix("\ufeff") if number == 1 else text) + rest
                lines = pc.split_pattern(pa.array([text.removesuffix("\n").encode()], pa.string()), "\n").values
                yield Numbered(lines, np.arange(number, number + len(lines)))
                number += len(lines)
        except UnicodeError as error:
            number += text.count("\n", 0, error.start) if isinstance(error, UnicodeEncodeError) else 0
            raise InputError(
                f"{file.name}, line {number}: not {encoding} text; name its encoding, as in --encoding cp1252 or utf-16"
            ) from None


class TextFile(Part):
    """A file in a text format. Opening one reads it through, so that faults show before any work is done."""

    def __init__(self, file: File, options: ReadOptions) -> None:
        self.file, self.name, self.options = file, file.name, options

    @abstractmethod
    def row_lines(self) -> Iterator[np.ndarray]:
        """The line on which each row starts, block by block."""

    def lines(self) -> Iterator[Numbered]:
        return read_lines(self.file, self.options.encoding)

    def filled_lines(self) -> Iterator[Numbered]:
        return filter(len, (block[~is_blank(block.items)] for block in self.lines()))

    def settings(self) -> object:
        """What decides how the decoded text is parsed, besides the format and the schema."""
        return None

    def content(self) -> Iterator[bytes]:
        yield repr((type(self).__name__, self.options.encoding, self.schema.names, self.settings())).encode()
        yield from self.file.stored_bytes()

    def locate(self, row: int) -> str:
        for numbers in self.row_lines():
            if row < len(numbers):
                return self.at_line(numbers[row])
            row -= len(numbers)
        return self.name

    def at_line(self, number: int) -> str:
        return f"{self.name}, line {number}"


class PlainText(TextFile):
    schema = pa.schema([("text", pa.string())])
    usual_columns = ("text", None)

    def __init__(self, file: File, options: ReadOptions) -> None:
        super().__init__(file, options)
        self.rows = sum(map(len, self.row_lines()))

    def tables(self, wanted: pa.Schema) -> Iterator[pa.Table]:
        return (pa.table({"text": block.items}) for block in self.filled_lines())

    def row_lines(self) -> Iterator[np.ndarray]:
        return (block.numbers for block in self.filled_lines())
