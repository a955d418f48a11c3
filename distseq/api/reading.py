"""Opens users' data for a run: the training set, and later data that must be read the same way."""

from __future__ import annotations

import os
import warnings
from dataclasses import asdict, replace
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa

from distseq.cluster.frames import Frame
from distseq.data.columns import Columns, with_unseen
from distseq.data.corpus import Corpus
from distseq.data.fields import Symbols
from distseq.data.shards import Shards, encode_shards
from distseq.data.sources import ReadOptions, Source
from distseq.data.sources.files import COMPRESSIONS
from distseq.data.sources.grouping import grouped, unsorted_time_column
from distseq.data.sources.opening import open_rows
from distseq.nn.tables import map_leaves
from distseq.storage import Location
from distseq.training.engine import Engine
from distseq.training.task import Task

_OF_THE_FILE = ("format", "header", "columns", "text_columns", "decimal")
_OF_GROUPING = ("group_by", "order_by", "date_order")


def open_corpus(data: Any, options: ReadOptions, engine: Engine) -> Corpus:
    corpus = _corpus(_open_rows(data, options, engine), options, engine)
    if options.group_by and not options.order_by and (name := unsorted_time_column(corpus.source, options.date_order)):
        warnings.warn(
            f"{corpus.source.name}: each group keeps the order of the file, which is not that of {name!r}; "
            f"to sort it, pass --order-by {name}",
            stacklevel=2,
        )
    return corpus


def reading_record(data: Any, corpus: Corpus, options: ReadOptions, task: Task) -> dict[str, Any]:
    """What a run remembers of how its training data was read."""
    depth = Columns(corpus).depth(task.fields[0].columns[0])
    return {"options": asdict(options), "suffix": _suffix(data), "depth": depth}


def open_like_training(data: Any, record: dict[str, Any], given: dict[str, Any], task: Task, engine: Engine) -> Corpus:
    """Options that are not `given` come from training where they apply: to the same kind of file, or a long table."""
    before = record["options"]
    is_alike = _suffix(data) is not None and _suffix(data) == record["suffix"]
    options = ReadOptions(**{name: before[name] for name in (*_OF_GROUPING, *_OF_THE_FILE * is_alike)} | given)
    source = _open_rows(data, options, engine)
    # A column of digits alone reads as numbers, which would spell a token such as 1.50 in another way.
    symbols = (field for field in task.fields if isinstance(field, Symbols) and field.value_type == "string")
    text = {field.columns[0].casefold() for field in symbols}
    retyped = [
        column.name
        for column in source.schema
        if column.name.casefold() in text and (column.name in source.doubts or pa.types.is_primitive(column.type))
    ]
    if retyped and any(piece.part.all_text for piece in source.pieces):
        options = replace(options, text_columns=(*options.text_columns, *retyped))
        source = _open_rows(data, options, engine)
    depth = Columns(Corpus(source, engine.cache)).depth(task.fields[0].columns[0])
    is_long = "group_by" in given or depth < record["depth"]
    return _corpus(source, options if is_long else ReadOptions(), engine)


def encode_for_evaluation(task: Task, corpus: Corpus) -> tuple[Task, Shards]:
    """The task comes back knowing the labels that only this data has."""
    task = replace(task, targets=map_leaves(lambda field: with_unseen(field, corpus), task.targets))
    return task, encode_shards(corpus, task.encoder)


def _open_rows(data: Any, options: ReadOptions, engine: Engine) -> Source:
    if frame := Frame.of(data):
        engine.share(engine.cache)
        return frame.staged(engine.cache / "frames", engine.map)
    return open_rows(data, options)


def _corpus(source: Source, options: ReadOptions, engine: Engine) -> Corpus:
    if options.group_by:
        source = grouped(source, options, engine.cache / "grouped")
    engine.share(*source.files)
    return Corpus(source, engine.cache, engine.map)


def _suffix(data: Any) -> str | None:
    """What kind of file the data is in, whatever its compression."""
    first = data[0] if isinstance(data, list | tuple) and data else data
    if not isinstance(first, str | os.PathLike):
        return None
    path = PurePosixPath(Location.of(first).name.lower())
    return (path.with_suffix("") if path.suffix in COMPRESSIONS else path).suffix
