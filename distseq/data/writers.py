"""Writes a stream of tables to one file, whole or not at all."""

from __future__ import annotations

import lzma
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from distseq.data import conll_output, text_output
from distseq.data.sources.files import COMPRESSIONS, format_and_compression
from distseq.errors import InputError
from distseq.storage import Location

_ROW_GROUP_BYTES = 16 << 20


def check_output(output: str | Path | Location) -> None:
    """Refuses an output that could not be written, before any work is spent on it."""
    location = Location.of(output)
    _format(location)
    with _writing(location):
        if location.info().type == fs.FileType.Directory:
            raise InputError(f"cannot write {location}: it is a folder")
        folder = location.parent
        while folder.is_local and not os.path.lexists(folder.path):  # missing folders are made only when writing
            folder = folder.parent
        probe = folder / f".probe-{os.urandom(6).hex()}"
        folder.filesystem.open_output_stream(probe.path).close()
        probe.delete()


def write_tables(tables: Iterable[pa.Table], output: str | Path | Location) -> int:
    """Writes tables of one schema in the format that the extension names, and returns the number of rows."""
    location = Location.of(output)
    check_output(location)
    format, compression = _format(location)
    tables = iter(tables)
    if (first := next(tables, None)) is None:
        raise InputError(f"there are no rows to write to {location}")
    rows = 0
    with ExitStack() as stack:  # faults of the code that makes the tables pass through as they are
        with _writing(location):
            draft = stack.enter_context(location.replacing())
            stream = stack.enter_context(_open(draft, compression))
            write = stack.enter_context(_WRITERS[format](stream, first.schema))
        for table in chain([first], tables):
            with _writing(location):
                write(table)
            rows += table.num_rows
        with _writing(location):
            stack.close()
    return rows


def _format(location: Location) -> tuple[str, str | None]:
    format, compression = format_and_compression(location.name)
    if format not in _WRITERS:
        raise InputError(
            f"cannot write {location}: its name must end in .parquet, .arrow, .jsonl, .csv, .tsv, .conllu or .conll, "
            f"and then optionally in {', '.join(COMPRESSIONS)}"
        )
    return format, compression


@contextmanager
def _writing(location: Location) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException, conll_output.UnwritableError) as error:
        cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
        raise InputError(f"cannot write {location}: {cause}") from None


@contextmanager
def _open(location: Location, compression: str | None) -> Iterator[Any]:
    is_xz = compression == "xz"
    with (
        location.filesystem.open_output_stream(location.path, compression=None if is_xz else compression) as stream,
        lzma.open(stream, "wb") if is_xz else nullcontext(stream) as content,
    ):
        yield content


@contextmanager
def _parquet(stream: Any, schema: pa.Schema) -> Iterator[Callable[[pa.Table], None]]:
    held: list[pa.Table] = []
    held_bytes = 0

    def write(table: pa.Table) -> None:
        nonlocal held_bytes
        held.append(table)
        held_bytes += table.nbytes
        if held_bytes >= _ROW_GROUP_BYTES:  # a row group for each small table would bloat the footer
            writer.write_table(pa.concat_tables(held))
            held.clear()
            held_bytes = 0

    with pq.ParquetWriter(stream, schema, compression="zstd") as writer:
        yield write
        if held:
            writer.write_table(pa.concat_tables(held))


@contextmanager
def _arrow(stream: Any, schema: pa.Schema) -> Iterator[Callable[[pa.Table], None]]:
    with pa.ipc.new_file(stream, schema) as writer:
        yield writer.write_table


@contextmanager
def _text(
    render: Callable[[pa.Table, int], str], stream: Any, schema: pa.Schema
) -> Iterator[Callable[[pa.Table], None]]:
    rows = 0

    def write(table: pa.Table) -> None:
        nonlocal rows
        if table.num_rows:
            stream.write(render(table, rows).encode())
            rows += table.num_rows

    yield write


_WRITERS: dict[str, Any] = {
    "parquet": _parquet,
    "arrow": _arrow,
    "jsonl": partial(_text, text_output.jsonl),
    "csv": partial(_text, partial(text_output.delimited, delimiter=",")),
    "tsv": partial(_text, partial(text_output.delimited, delimiter="\t")),
    "conllu": partial(_text, conll_output.conllu),
    "conll": partial(_text, conll_output.conll),
}
