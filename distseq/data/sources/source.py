"""A source is a list of pieces that share a schema. Each piece reads one part, such as a file."""

from __future__ import annotations

import hashlib
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from lzma import LZMAError
from typing import Any

import pyarrow as pa

from distseq.data.sources import limits
from distseq.data.sources.types import common_type, conform, plain_type
from distseq.errors import InputError, suggestion
from distseq.storage import Location

# Part of every digest. Raise it when the same bytes come to be read as other values.
READER_VERSION = 1


class Part(ABC):
    """What a format implements: some rows, in the types in which they are stored."""

    name: str
    schema: pa.Schema
    rows: int
    usual_columns: tuple[str | None, str | None] = (None, None)
    all_text = False  # the file stores text, so it can give any column as strings
    doubts: Mapping[str, str] = {}  # for a column, why it should not be trained on as it was read

    @abstractmethod
    def tables(self, wanted: pa.Schema) -> Iterator[pa.Table]:
        """At least the wanted columns, in types that `conform` can turn into the wanted ones."""

    @abstractmethod
    def content(self) -> Iterable[bytes | pa.Buffer]:
        """Everything that the rows depend on."""

    def locate(self, row: int) -> str:
        return f"{self.name}, row {row + 1}"


@dataclass(frozen=True)
class Piece:
    """Rows that one worker reads in order. For files it holds no data, so it is cheap to send."""

    part: Part
    schema: pa.Schema
    stored_names: Mapping[str, str]  # for the source's columns that the part has
    constants: Mapping[str, Any]  # Hive partition values

    @property
    def rows(self) -> int:
        return self.part.rows

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """The rows in order, in tables of a few MB and one chunk, with the source's types."""
        schema = self.schema if columns is None else pa.schema(map(self.schema.field, dict.fromkeys(columns)))
        stored = [
            (self.stored_names[column.name], column.type) for column in schema if column.name in self.stored_names
        ]
        wanted = pa.schema(stored or [self.part.schema.field(0)])  # one column at least, to count the rows
        done = 0
        with reading(self.part.name):
            for table in self.part.tables(wanted):
                table = table.select(wanted.names)
                sizes = limits.row_sizes(table)
                if sizes.max(initial=0) > limits.MAX_ROW_BYTES:
                    raise limits.too_long(self.locate(done + int(sizes.argmax())))
                for start, stop in limits.cuts(sizes, limits.TABLE_BYTES):
                    rows = table.slice(start, stop - start)
                    yield pa.table([self._column(rows, column) for column in schema], schema=schema)
                done += table.num_rows
        if done != self.rows:
            raise InputError(f"{self.part.name} changed while it was read: it had {self.rows:,} rows, now {done:,}")

    def digest(self) -> str:
        """A hash of the content and of all else that changes what is read, but not of paths or times."""
        columns = [(column.name, str(column.type)) for column in self.schema]
        hasher = hashlib.sha256(repr((READER_VERSION, columns, sorted(self.constants.items()))).encode())
        with reading(self.part.name):
            for chunk in self.part.content():
                hasher.update(chunk)
        return hasher.hexdigest()

    def locate(self, row: int) -> str:
        """Where the user finds this piece's row (from 0). Lines and rows in the answer count from 1."""
        return self.part.locate(int(row))

    def _column(self, table: pa.Table, column: pa.Field) -> pa.Array:
        if column.name not in self.stored_names:
            return pa.repeat(pa.scalar(self.constants.get(column.name), column.type), table.num_rows)
        try:
            chunks = [conform(chunk, column.type) for chunk in table[self.stored_names[column.name]].chunks]
        except pa.ArrowException as error:
            raise InputError(f"{self.part.name}, column {column.name!r}: {error}") from None
        return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)


@dataclass(frozen=True)
class Source:
    name: str
    schema: pa.Schema
    pieces: list[Piece] = field(repr=False)
    usual_columns: tuple[str | None, str | None] = (None, None)
    doubts: Mapping[str, str] = field(default_factory=dict)
    files: Sequence[Location] = field(default=(), repr=False)  # the user's files, which a worker needs to read a piece

    @staticmethod
    def of(name: str, parts: Sequence[Part], partitions: Sequence[Mapping[str, Any]] = ()) -> Source:
        """Merges the parts' columns by name. A column that a part lacks is null there."""
        kept = [
            (part, values) for part, values in zip(parts, partitions or [{}] * len(parts), strict=True) if part.rows
        ]
        if not any(part.schema for part, _ in kept):
            raise InputError(f"{name} has no rows")
        types: dict[str, pa.DataType] = {}
        owners: dict[str, list[Part]] = {}
        namings = [_merge_columns(part, types, owners) for part, _ in kept]
        for _, values in kept:
            for key, value in values.items():
                if types.get(key, pa.null()) == pa.null():
                    types[key] = pa.scalar(value).type
        schema = pa.schema(types)
        pieces = [Piece(part, schema, names, values) for (part, values), names in zip(kept, namings, strict=True)]
        doubts = {
            column: piece.part.doubts[stored]
            for piece in reversed(pieces)
            for column, stored in piece.stored_names.items()
            if stored in piece.part.doubts
        }
        return Source(name, schema, pieces, kept[0][0].usual_columns, doubts)

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        for piece in self.pieces:
            yield from piece.tables(columns)

    def column(self, name: str) -> str:
        """The real name of a column that is about to be used. Letter case matters only between two that match."""
        found = find_column(name, self.schema.names, self.name)
        if found in self.doubts:
            raise InputError(self.doubts[found])
        return found

    def default_columns(self) -> tuple[str | None, str | None]:
        """The format's usual input and target."""
        return self.usual_columns


def find_column(name: str, names: Sequence[str], where: str) -> str:
    matches = [name] if name in names else [other for other in names if other.casefold() == name.casefold()]
    if len(matches) != 1:
        hint = f"did you mean {' or '.join(map(repr, matches))}?" if matches else suggestion(name, names)
        raise InputError(f"{where} has no column {name!r}; {hint}")
    return matches[0]


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Reports what Arrow, a decompressor or the file system raises as a fault of this file."""
    try:
        yield
    except (pa.ArrowException, OSError, EOFError, LZMAError, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise InputError(f"cannot read {name}: {os.strerror(error.errno)}") from None
        raise InputError(f"cannot read {name} (is it truncated or damaged?): {str(error)[:300].strip()}") from None


def _merge_columns(part: Part, types: dict[str, pa.DataType], owners: dict[str, list[Part]]) -> dict[str, str]:
    """Widens `types` to hold the part's columns, and returns the part's name for each."""
    counts = Counter(part.schema.names)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise InputError(f"{part.name} has two columns named {repeated[0]!r}")
    limits.check_depth(part.schema, part.name)
    respelled = {name.casefold(): name for name in types if name not in counts}
    stored_names = {}
    for column in part.schema:
        name = column.name if column.name in types else respelled.pop(column.name.casefold(), column.name)
        known, own = types.get(name, pa.null()), plain_type(column.type)
        merged = own if known in (own, pa.null()) else common_type(known, own)
        if merged is None:
            sides = [(own, [part]), (known, owners[name])]
            if not all(kind == pa.string() or all(one.all_text for one in parts) for kind, parts in sides):
                raise InputError(f"column {name!r} holds {known} in {owners[name][0].name} but {own} in {part.name}")
            merged = pa.string()
        if own != pa.null():
            owners.setdefault(name, []).append(part)
        types[name], stored_names[name] = merged, column.name
    return stored_names
