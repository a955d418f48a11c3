"""A trained model, loaded from a run or an export."""

from __future__ import annotations

import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from distseq.api.next_token import next_token_task
from distseq.api.reading import open_like_training
from distseq.api.task_functions import TaskSpec, build_task, find_task
from distseq.data.columns import Columns
from distseq.data.corpus import Corpus, over_tables, renamed
from distseq.data.plan import pack
from distseq.errors import InputError
from distseq.options import BUILT_IN_TASKS, Resources, options_of, sort_options
from distseq.read_options import ReadOptions
from distseq.storage import Location
from distseq.training.checkpoints import Checkpoints
from distseq.training.description import rebuild_task
from distseq.training.engine import Engine
from distseq.training.prediction import Predictor, prediction_names
from distseq.training.run_folder import MODEL, read_settings
from distseq.training.task import Task
from distseq.training.tensor_files import read_record

# A worker gets this much at a time: enough to sort by length, little enough to spread a small file.
CHUNK_TOKENS = 16384


@dataclass(frozen=True)
class Model:
    task: Task
    step: int
    settings: dict[str, Any]  # run.json

    @property
    def module(self) -> torch.nn.Module:
        return self.task.model

    def predict(self, data: Any, *, next_token: bool = False, **options: Any) -> list[Any]:
        """A prediction for each row, computed in this process. With several targets, a dict of them.

        With `next_token`, a language model gives only the token that follows the row.
        """
        if next_token:
            return replace(self, task=next_token_task(self.task)).predict(data, **options)
        resources, reading = sort_options({"workers": 0} | options, Resources, ReadOptions)
        engine = Engine(Resources(**resources))
        names = prediction_names(self.task)
        tables = self.annotate(self.open(data, reading, engine), engine, keep_columns=False)
        return [row for table in tables for row in (table if len(names) > 1 else table[names[0]]).to_pylist()]

    def open(self, data: Any, read_options: dict[str, Any], engine: Engine) -> Corpus:
        return open_like_training(data, self.settings["reading"], read_options, self.task, engine)

    def predictor(self, resources: Resources) -> Callable[[torch.device], Predictor]:
        precision = self.settings["options"]["precision"]
        return partial(Predictor, self.task, precision=precision, micro_batch_tokens=resources.micro_batch_tokens)

    def annotate(self, corpus: Corpus, engine: Engine, *, keep_columns: bool = True) -> Iterator[pa.Table]:
        """The data with its predictions appended, a few thousand tokens at a time, in order."""
        encoder = replace(self.task.encoder, targets=())
        names = corpus.real_names(encoder.columns)
        if keep_columns:
            check_free(self.task, corpus.source.schema.names, corpus.source.name)
        waiting: deque[pa.Table] = deque()

        def chunks() -> Iterator[pa.Table]:
            for piece in corpus.source.pieces:
                columns = None if keep_columns else names.values()
                for table, encoded in over_tables(
                    lambda table: (table, encoder(renamed(table, names))), piece, columns
                ):
                    for rows in pack(np.arange(len(table)), encoded["size"].to_numpy(), CHUNK_TOKENS):
                        waiting.append(table.slice(rows[0], len(rows)))
                        yield encoded.take(rows)

        for predictions in engine.serve(self.predictor(engine.resources), chunks()):
            table = waiting.popleft()
            kept = dict(zip(table.column_names, table.columns, strict=True)) if keep_columns else {}
            yield pa.table(kept | predictions)


def check_free(task: Task, columns: Iterable[str], where: str) -> None:
    """Refuses data whose own columns the predictions would hide. Spark and the readers ignore letter case."""
    names = {name.casefold() for name in prediction_names(task)}
    if taken := [name for name in columns if name.casefold() in names]:
        raise InputError(f"{where} already has a column {taken[0]!r}; rename or drop it")


def load(run: str | os.PathLike[str], *, task: TaskSpec | None = None, checkpoint: str | int = "best") -> Model:
    """No code in or named by the folder is run, so a model with classes or functions of your own needs its `task`."""
    folder = Location.of(run)
    settings, stored = read_settings(folder), read_record(folder / MODEL)
    if task is None and "task" in stored:
        with torch.random.fork_rng(devices=[]):
            built = rebuild_task(stored["task"])
    elif task is None and settings["task"] not in BUILT_IN_TASKS:
        raise InputError(
            f"{folder} uses {stored['needs_code']}, and a run never loads code by itself. "
            "Pass its task again: --task FILE.py, or task=function"
        )
    else:
        function = find_task(task or settings["task"])
        known = {name: value for name, value in settings["task_options"].items() if name in options_of(function)}
        built = build_task(function, Columns(None, stored["answers"]), sort_options(known, function)[0], seed=None)
    chosen = Checkpoints(folder, partial(warnings.warn, stacklevel=1)).choose(checkpoint)
    if settings["options"]["precision"] == "float64":
        built.network.double()
    try:
        built.network.load_state_dict(chosen.tree("model"))
    except RuntimeError as error:
        raise InputError(f"the task does not match the weights in {folder}: {error}") from None
    built.network.eval()
    return Model(built, chosen.progress.step, settings)
