"""From the arguments of `train` to a job, with all the data checked and encoded."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from distseq.api.reading import encode_for_evaluation, open_corpus, open_like_training, reading_record
from distseq.api.task_functions import TaskFunction, TaskSpec, build_task, find_task, name_of
from distseq.data.columns import Columns
from distseq.data.corpus import Corpus
from distseq.data.shards import encode_shards
from distseq.errors import InputError
from distseq.options import Resources, RunOptions, options_of, sort_options
from distseq.read_options import ReadOptions
from distseq.storage import Location
from distseq.training.engine import Engine
from distseq.training.job import Callback, Job
from distseq.training.run_folder import identity_of


@dataclass(frozen=True)
class Arguments:
    """The keywords of one call, checked and sorted by whom they are for."""

    name: str
    function: TaskFunction
    resources: Resources
    reading: ReadOptions
    for_run: dict[str, Any]
    for_task: dict[str, Any]

    @staticmethod
    def of(task: TaskSpec, options: dict[str, Any]) -> Arguments:
        function = find_task(task)
        resources, reading, for_run, for_task = sort_options(options, Resources, ReadOptions, RunOptions, function)
        for name, value in for_task.items():
            if not _is_json(value):
                raise InputError(
                    f"a run stores its options as JSON, which {name} is not; bind it with functools.partial"
                )
        return Arguments(name_of(task), function, Resources(**resources), ReadOptions(**reading), for_run, for_task)

    @property
    def task_options(self) -> dict[str, Any]:
        """With the defaults, so that a later change of one is noticed."""
        defaults = {name: option.default for name, option in options_of(self.function).items()}
        return {name: value for name, value in defaults.items() if _is_json(value)} | self.for_task


@dataclass(frozen=True)
class Setup:
    job: Job
    settings: dict[str, Any]  # for run.json
    answers: dict[str, Any]
    corpora: tuple[Corpus, Corpus | None]


def set_up(
    arguments: Arguments,
    train: Any,
    valid: Any,
    run: Location,
    engine: Engine,
    callbacks: Sequence[Callback] = (),
    *,
    corpora: tuple[Corpus, Corpus | None] | None = None,
) -> Setup:
    """With the `corpora` of an earlier call, the data is not opened and hashed again."""
    corpus, valid_corpus = corpora or (open_corpus(train, arguments.reading, engine), None)
    columns = Columns(corpus)
    task = build_task(arguments.function, columns, arguments.for_task, seed=arguments.for_run.get("seed", 0))
    if "seed" in task.defaults:
        raise InputError("a Task's defaults cannot hold the seed, since the seed has already decided its weights")
    [defaults] = sort_options(task.defaults, RunOptions)
    options = RunOptions(**defaults | arguments.for_run)
    reading = reading_record(train, corpus, arguments.reading, task)
    train_shards, valid_shards = encode_shards(corpus, task.encoder), None
    if valid is not None:
        valid_corpus = valid_corpus or open_like_training(
            valid, reading, {"encoding": arguments.reading.encoding}, task, engine
        )
        task, valid_shards = encode_for_evaluation(task, valid_corpus)
    job = Job(
        task=task,
        train=train_shards,
        valid=valid_shards,
        pieces=corpus.source.pieces,
        run=run,
        options=options,
        micro_batch_tokens=arguments.resources.micro_batch_tokens,
        callbacks=callbacks,
    )
    digests = {"train": corpus.digest, "valid": valid_corpus.digest if valid_corpus else None}
    settings = {
        "task": arguments.name,
        "task_options": arguments.task_options,
        "data": {
            "train": corpus.source.name,
            "valid": valid_corpus and valid_corpus.source.name,
            "rows": train_shards.rows,
            "tokens": train_shards.tokens,
        },
        "reading": reading,
        "identity": identity_of(job, task_options=arguments.task_options, digests=digests),
    }
    return Setup(job, settings, columns.answers, (corpus, valid_corpus))


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True
