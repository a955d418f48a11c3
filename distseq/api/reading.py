"""Opens users' data for a run: the training set, and later data that must be read the same way."""

from __future__ import annotations

import os
from dataclasses import asdict, replace
from pathlib import PurePosixPath
from typing import Any

from distseq.data.columns import Columns, with_unseen
from distseq.data.corpus import Corpus
from distseq.data.fields import Symbols
from distseq.data.shards import Shards, encode_shards
from distseq.data.sources import ReadOptions, open_source
from distseq.nn.tables import map_leaves
from distseq.training.engine import Engine
from distseq.training.task import Task

_OF_THE_FILE = ("format", "header", "columns", "text_columns", "decimal")
_OF_GROUPING = ("group_by", "order_by", "date_order")


def open_corpus(data: Any, options: ReadOptions, engine: Engine) -> Corpus:
    return Corpus(open_source(data, options, scratch=engine.cache / "grouped"), engine.cache, engine.map)


def reading_record(data: Any, corpus: Corpus, options: ReadOptions, task: Task) -> dict[str, Any]:
    """What a run remembers of how its training data was read."""
    depth = Columns(corpus).depth(task.fields[0].columns[0])
    return {"options": asdict(options), "suffix": _suffix(data), "depth": depth}


def open_like_training(data: Any, record: dict[str, Any], given: dict[str, Any], task: Task, engine: Engine) -> Corpus:
    """Options that are not `given` come from training where they apply: to the same kind of file, or a long table."""
    before = record["options"]
    is_alike = _suffix(data) is not None and _suffix(data) == record["suffix"]
    grouping = {name: before[name] for name in _OF_GROUPING}
    inherited = {name: before[name] for name in _OF_THE_FILE if is_alike}
    options = ReadOptions(**inherited | {name: value for name, value in given.items() if name not in _OF_GROUPING})
    corpus = open_corpus(data, options, engine)
    first, columns = options, Columns(corpus)
    # A column of digits alone reads as numbers, which would lose the zeros of a token such as 007.
    present = {name.casefold() for name in columns.names}
    text = [field.columns[0] for field in task.fields if isinstance(field, Symbols) and field.value_type == "string"]
    if retyped := [name for name in text if name.casefold() in present and columns.kind(name) != "text"]:
        options = replace(options, text_columns=(*options.text_columns, *retyped))
    if "group_by" in given or (before["group_by"] and columns.depth(task.fields[0].columns[0]) < record["depth"]):
        options = replace(options, **grouping | {name: given[name] for name in _OF_GROUPING if name in given})
    return corpus if options == first else open_corpus(data, options, engine)


def encode_for_evaluation(task: Task, corpus: Corpus) -> tuple[Task, Shards]:
    """The task comes back knowing the labels that only this data has."""
    task = replace(task, targets=map_leaves(lambda field: with_unseen(field, corpus), task.targets))
    return task, encode_shards(corpus, task.encoder)


def _suffix(data: Any) -> str | None:
    return PurePosixPath(str(data).partition("?")[0]).suffix.lower() if isinstance(data, str | os.PathLike) else None
