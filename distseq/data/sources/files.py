"""Finds the files behind a path, folder, glob or URI, and opens them."""

from __future__ import annotations

import lzma
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import IO, Any
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from distseq.errors import InputError
from distseq.storage import Location

FORMATS = {
    **dict.fromkeys([".parquet", ".pq", ".parq"], "parquet"),
    **dict.fromkeys([".arrow", ".feather", ".ipc", ".arrows"], "arrow"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".csv", ".data"], "csv"),
    **dict.fromkeys([".tsv", ".tab"], "tsv"),
    ".conllu": "conllu",
    **dict.fromkeys([".conll", ".bio", ".iob", ".iob2"], "conll"),
    **dict.fromkeys([".txt", ".text"], "text"),
}
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".xz": "xz"}
_NOTES = re.compile(r"(readme|licen[cs]e|notice)(\.(txt|md|rst))?", re.IGNORECASE)
_WILDCARD = re.compile(r"[*?\[]")


def format_and_compression(name: str) -> tuple[str | None, str | None]:
    path = PurePosixPath(name.lower())
    compression = COMPRESSIONS.get(path.suffix)
    return FORMATS.get((path.with_suffix("") if compression else path).suffix), compression


@dataclass(frozen=True)
class File:
    location: Location
    name: str  # for messages
    partition: dict[str, str] = field(default_factory=dict)

    @property
    def format(self) -> str | None:
        return format_and_compression(self.location.name)[0]

    @property
    def compression(self) -> str | None:
        return format_and_compression(self.location.name)[1]

    @contextmanager
    def stream(self) -> Iterator[IO[bytes]]:
        """The content, decompressed."""
        is_xz = self.compression == "xz"  # the one that Arrow lacks
        filesystem, path = self.location.filesystem, self.location.path
        with (
            filesystem.open_input_stream(path, compression=None if is_xz else self.compression) as stream,
            lzma.open(stream) if is_xz else nullcontext(stream) as content,
        ):
            yield content

    def seekable(self) -> pa.NativeFile:
        if not self.compression:
            return self.location.filesystem.open_input_file(self.location.path)
        with self.stream() as stream:
            return pa.BufferReader(stream.read())

    def stored_bytes(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        with self.location.filesystem.open_input_file(self.location.path) as file:
            stop = file.size() if stop is None else stop
            step = 8 << 20
            for offset in range(start, stop, step):
                yield file.read_at(min(step, stop - offset), offset)


def shown(where: Any) -> str:
    """A local path as the user typed it; a URI without its credentials."""
    return str(Location.of(where) if "://" in str(where) else where)


def find_files(where: Any, format: str | None) -> list[File]:
    """The data files, in the order of their paths."""
    location, name = Location.of(where), shown(where)
    kind = location.info().type
    if kind == fs.FileType.File:
        return [File(location, name)]
    if kind == fs.FileType.Directory:
        files = _one_format(list(_walk(location, name.rstrip("/"), ["**"], {})), name, format)
    elif _WILDCARD.search(name):
        root, pattern = location.parent, [location.name]
        while _WILDCARD.search(root.path) and not root.exists():
            root, pattern = root.parent, [root.name, *pattern]
        prefix = "/".join(name.rstrip("/").split("/")[: -len(pattern)])
        found = {file.name: file for file in _walk(root, prefix, [*pattern, "**"], {})}
        files = [found[key] for key in sorted(found)]
    elif kind == fs.FileType.NotFound:
        raise InputError(f"{name} does not exist")
    else:
        raise InputError(f"{name} is a pipe or a device; data is read more than once, so save it to a file")
    if not files:
        raise InputError(f"found no data files in {name}")
    return files


def partition_values(files: Sequence[File]) -> list[dict[str, Any]]:
    """Each file's Hive partition values: integers where all of a key's values are, else text."""
    null = "__HIVE_DEFAULT_PARTITION__"
    pairs = {pair for file in files for pair in file.partition.items()}
    texts = {key for key, value in pairs if value != null and not re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value)}
    typed = {(key, value): None if value == null else value if key in texts else int(value) for key, value in pairs}
    return [{key: typed[key, value] for key, value in file.partition.items()} for file in files]


def _walk(folder: Location, name: str, pattern: list[str], partition: dict[str, str]) -> Iterator[File]:
    """Files below `folder` that match the pattern's segments, less the markers and checksums of Spark and Hadoop."""
    listing = folder.filesystem.get_file_info(fs.FileSelector(folder.path, allow_not_found=True))
    entries = {entry.base_name: entry for entry in listing}
    if "_delta_log" in entries or ".hoodie" in entries:
        raise InputError(f"{name} is a Delta or Hudi table, whose files hold deleted rows too; pass a Spark DataFrame")
    if "_temporary" in entries and "_SUCCESS" not in entries:
        raise InputError(f"{name} holds _temporary and no _SUCCESS: the job that writes it has not finished")
    segment, *rest = pattern
    if segment == "**" and rest:
        yield from _walk(folder, name, rest, partition)
    for child, entry in sorted(entries.items()):
        key, is_partition, value = child.partition("=")
        is_hidden = child.startswith((".", "_")) and not is_partition and child[0] != segment[0]
        if is_hidden or child.endswith((".crc", "_$folder$")) or not fnmatchcase(child, segment):
            continue
        location, child_name = folder / child, f"{name}/{child}" if name else child
        if entry.type == fs.FileType.Directory:
            values = partition | {unquote(key): unquote(value)} if is_partition else partition
            yield from _walk(location, child_name, pattern if segment == "**" else rest, values)
        elif set(rest) <= {"**"} and not _NOTES.fullmatch(child):
            yield File(location, child_name, partition)


def _one_format(files: list[File], name: str, format: str | None) -> list[File]:
    if format and any(file.format == format for file in files):
        return [file for file in files if file.format in (format, None)]
    examples = list({file.format: file.location.name for file in files if file.format}.values())
    if len(examples) > 1:
        raise InputError(f"{name} mixes formats ({examples[0]}, {examples[1]}); choose one with a glob or --format")
    return files
