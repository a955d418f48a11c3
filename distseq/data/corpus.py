"""A source with its content hashed, and a way to run a function over its pieces."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import pyarrow as pa

from distseq.data.nested import BadRow
from distseq.data.sources import Piece, Source
from distseq.errors import InputError
from distseq.storage import Location

T = TypeVar("T")
# Applies a function to each item and yields the results in order: `map` here, Ray Data on a cluster.
Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]


class Corpus:
    def __init__(self, source: Source, cache: Location, mapper: Mapper = map) -> None:
        self.source, self.cache, self.map = source, cache, mapper

    @cached_property
    def digests(self) -> list[str]:
        return list(self.map(_digest, self.source.pieces))

    @property
    def digest(self) -> str:
        return hashlib.sha256("".join(self.digests).encode()).hexdigest()

    def real_names(self, columns: Iterable[str]) -> dict[str, str]:
        """The source's spelling of each column."""
        return {name: self.source.column(name) for name in columns}


def check_unchanged(piece: Piece, digest: str) -> None:
    """Called before anything read from the piece is cached under its digest."""
    if piece.digest() != digest:
        raise InputError(f"{piece.part.name} changed while it was read; run the command again")


def renamed(table: pa.Table, names: dict[str, str]) -> pa.Table:
    return pa.table({name: table[real] for name, real in names.items()})


def over_tables(function: Callable[[pa.Table], T], piece: Piece, columns: Iterable[str] | None) -> Iterator[T]:
    """`function` of each table of a piece, with the file and line added to a complaint about a row."""
    first_row = 0
    for table in piece.tables(None if columns is None else list(dict.fromkeys(columns))):
        try:
            if len(table):
                yield function(table)
        except BadRow as bad:
            raise bad.at(piece.locate(first_row + bad.row)) from None
        first_row += len(table)


def _digest(piece: Piece) -> str:
    return piece.digest()
