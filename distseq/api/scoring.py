"""Evaluates a run, and writes its predictions."""

from __future__ import annotations

import os
import uuid
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from distseq.api.control import Control
from distseq.api.engines import open_engine
from distseq.api.frame_prediction import predict_lazily
from distseq.api.model import load
from distseq.api.next_token import next_token_task
from distseq.api.reading import encode_for_evaluation
from distseq.api.task_functions import TaskSpec
from distseq.cluster.discovery import check_outlives_job
from distseq.cluster.frames import Frame
from distseq.data.shards import Shards
from distseq.data.writers import check_output, write_tables
from distseq.options import Resources, sort_options
from distseq.read_options import ReadOptions
from distseq.storage import Location
from distseq.training.evaluation import evaluate_shares, evaluation_budget
from distseq.training.job import Worker
from distseq.training.progress import Display
from distseq.training.runner import Runner
from distseq.training.task import Task


def evaluate(
    run: str | os.PathLike[str],
    data: Any,
    *,
    task: TaskSpec | None = None,
    checkpoint: str | int = "best",
    **options: Any,
) -> dict[str, float]:
    """The number of rows, the loss, the task's metrics, and the step of the checkpoint that was used."""
    for_engine, reading = sort_options(options, Resources, ReadOptions)
    resources, model = Resources(**for_engine), load(run, task=task, checkpoint=checkpoint)
    with open_engine(resources, Location.of(run)) as engine:
        engine.share(engine.cache)
        extended, shards = encode_for_evaluation(model.task, model.open(data, reading, engine))
        score = partial(_score, extended, shards, model.settings["options"], resources.micro_batch_tokens)
        scores = engine.launch(score, Control(Display(quiet=resources.quiet)))
    return {"rows": shards.rows, **scores, "step": model.step}


def _score(task: Task, shards: Shards, options: dict[str, Any], cap: int | None, worker: Worker) -> dict[str, float]:
    runner = Runner(task, worker.device, precision=options["precision"], micro_batch_tokens=cap)
    loader = task.loader(shards, worker.group, batch_tokens=evaluation_budget(runner, options["batch_tokens"]))
    return evaluate_shares(runner, loader.sweep(), worker.group)


def predict(
    run: str | os.PathLike[str],
    data: Any,
    *,
    output: str | os.PathLike[str] | None = None,
    task: TaskSpec | None = None,
    checkpoint: str | int = "best",
    next_token: bool = False,
    **options: Any,
) -> Any:
    """The data's columns plus `prediction`, in input order.

    With `output` they stream to that file, and the number of rows is returned; without, they come as an Arrow table,
    or, for a Spark DataFrame or a Ray Dataset, as a lazy frame of the same kind. With `next_token`, a language model
    gives only the token that follows each row.
    """
    for_engine, reading = sort_options(options, Resources, ReadOptions)
    if output is not None:
        check_outlives_job(Location.of(output), "--output")
        check_output(Location.of(output))
    model = load(run, task=task, checkpoint=checkpoint)
    if next_token:
        model = replace(model, task=next_token_task(model.task))
    resources, frame = Resources(**for_engine), Frame.of(data) if output is None else None
    if frame and not reading.get("group_by", model.settings["reading"]["options"]["group_by"]):
        return predict_lazily(model, frame, resources)
    with open_engine(resources, Location.of(run)) as engine:
        tables = model.annotate(model.open(data, reading, engine), engine)
        if frame:  # a long table, whose rows have to be grouped first
            write_tables(tables, file := engine.cache / "frames" / f"predictions-{uuid.uuid4().hex}.parquet")
            return frame.read(file)
        return pa.concat_tables(tables) if output is None else write_tables(tables, Location.of(output))
