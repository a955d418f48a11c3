"""Turns whatever the user passes as data into a Source."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from distseq.data.sources.columnar import read_arrow, read_parquet
from distseq.data.sources.conll import Conll, ConllU
from distseq.data.sources.delimited import Delimited
from distseq.data.sources.files import File, find_files, partition_values, shown
from distseq.data.sources.grouping import grouped
from distseq.data.sources.jsonl import JsonLines
from distseq.data.sources.lines import PlainText, is_blank, matches, read_lines, sample_of
from distseq.data.sources.memory import memory_source
from distseq.data.sources.source import Part, Source, reading
from distseq.errors import InputError
from distseq.read_options import ReadOptions
from distseq.storage import Location

_BINARY_READERS = {"parquet": read_parquet, "arrow": read_arrow}
_TEXT_READERS: dict[str, Callable[[File, ReadOptions], Part]] = {
    "jsonl": JsonLines,
    "csv": Delimited,
    "tsv": partial(Delimited, usual_delimiter="\t"),
    "conllu": ConllU,
    "conll": Conll,
    "text": PlainText,
}
_PATH_TYPES = (str, os.PathLike, Location)
_OPENING_THREADS = 4


def open_source(data: Any, options: ReadOptions | None = None, *, scratch: Location | None = None) -> Source:
    """Opens paths, globs, folders or URIs, or data in memory. A long table is grouped into files in `scratch`."""
    options = options or ReadOptions()
    source = open_rows(data, options)
    return grouped(source, options, scratch) if options.group_by else source


def open_rows(data: Any, options: ReadOptions) -> Source:
    """The rows as they are stored, even those of a long table."""
    if isinstance(data, Source):
        return data
    paths = [data] if isinstance(data, _PATH_TYPES) else data
    if isinstance(paths, list | tuple) and paths and all(isinstance(path, _PATH_TYPES) for path in paths):
        return _file_source(paths, options)
    return memory_source(data)


def _file_source(paths: Sequence[Any], options: ReadOptions) -> Source:
    files = []
    for path in paths:
        try:
            files += find_files(path, options.format)
        except OSError as error:
            raise InputError(f"cannot list {shown(path)[:200]}: {str(error)[-300:]}") from None
    with ThreadPoolExecutor(_OPENING_THREADS) as pool:
        opened = list(pool.map(lambda file: _parts(file, options), files))
    partitions = [values for values, parts in zip(partition_values(files), opened, strict=True) for _ in parts]
    name = shown(paths[0]) + f" and {len(paths) - 1} more" * (len(paths) > 1)
    source = Source.of(name, [part for parts in opened for part in parts], partitions)
    return replace(source, files=[file.location for file in files])


def _parts(file: File, options: ReadOptions) -> list[Part]:
    with reading(file.name):
        format = file.format if file.format in _BINARY_READERS else options.format or file.format
        format = format or _format_by_content(file, options)
        if format in _BINARY_READERS:
            return _BINARY_READERS[format](file, options)
        return [_TEXT_READERS[format](file, options)]


def _format_by_content(file: File, options: ReadOptions) -> str:
    """For files that go without a telling name: the parts that Hive writes, and corpora such as eng.testa."""
    with file.stream() as stream:
        start = stream.read(6)
    if start.startswith(b"PAR1"):
        return "parquet"
    if start == b"ARROW1":
        return "arrow"
    if not any(byte < 9 for byte in start) or options.encoding != "utf-8":
        sample = sample_of(read_lines(file, options.encoding))
        if sample is None or (blank := is_blank(sample.items)).all():
            return "text"
        filled = sample[~blank].items
        if matches(filled, r"^\s*\{.*\}\s*$").all():
            return "jsonl"
        if matches(filled, r"^(#|\d[\d.-]*(\t[^\t]*){9}$)").all():
            return "conllu"
        words = filled.filter(~matches(filled, "^# ")).to_pylist()
        widths = np.bincount([len(line.split()) for line in words], minlength=1)
        if blank.any() and 1 < widths.argmax() < 6 and widths.max() >= 0.99 * len(words):
            return "conll"
    raise InputError(f"cannot tell the format of {file.name} from its name; pass --format (csv, conll, text, ...)")
