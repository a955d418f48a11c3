"""Finds the rows on which a model's loss is highest, within a budget of rows and time."""

from __future__ import annotations

import heapq
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import torch

from distseq.api.model import Model
from distseq.data.corpus import Corpus, renamed
from distseq.data.encoding import Batch
from distseq.data.fields import Field, Labels, Symbols
from distseq.data.nested import BadRow
from distseq.data.sources import Piece
from distseq.nn import loss_count, loss_total
from distseq.nn.loss import mean_loss
from distseq.nn.tables import map_leaves
from distseq.reporting.comparison import Comparison, compare
from distseq.training.prediction import Predictor
from distseq.training.runner import Runner
from distseq.training.task import CPU, Task

SHOWN = 10
MOST_ROWS, MOST_SECONDS, MOST_ROW_TOKENS = 10_000, 20.0, 100_000


@dataclass
class Row:
    loss: float  # what `evaluate` gives for this row alone
    total: float  # before the division by its number of targets
    piece: Piece
    index: int  # in the piece
    table: pa.Table
    comparison: Comparison = field(init=False)

    @property
    def place(self) -> str:
        return self.piece.locate(self.index)


@dataclass
class WorstRows:
    data: str
    step: int
    rows: int
    is_streamed: bool
    reached: int = 0  # the rows up to the last one that was scored
    scored: int = 0
    too_long: int = 0
    without_targets: int = 0
    is_cut_short: bool = False
    by_loss: list[Row] = field(default_factory=list)
    by_total: list[Row] = field(default_factory=list)  # empty if it would repeat the other


def find_worst_rows(model: Model, corpus: Corpus) -> WorstRows:
    """Each row goes through the model alone, since only then does any criterion give that row's own loss."""
    found = WorstRows(corpus.source.name, model.step, corpus.source.rows, model.task.streams is not None)
    precision, deadline = model.settings["options"]["precision"], time.monotonic() + MOST_SECONDS
    for piece, start, indices, table in _sample(corpus, model.task):
        try:
            task = _reading(model.task, table)
            batch = Batch.from_table(task.encoder(table), indices) if len(table) else None
        except BadRow as bad:
            raise bad.at(piece.locate(indices[bad.row])) from None
        runner = Runner(task, CPU, precision=precision, micro_batch_tokens=None)
        for place, index in enumerate(indices.tolist()):
            assert batch is not None
            if found.scored and time.monotonic() > deadline:
                found.is_cut_short = True
                break
            found.reached = start + index + 1
            if batch.sizes[place] > MOST_ROW_TOKENS:
                found.too_long += 1
            elif (losses := _losses(runner, batch[np.array([place])])) is None:
                found.without_targets += 1
            else:
                found.scored += 1
                row = Row(*losses, piece, index, table.take([place]))  # a copy, which frees the table
                found.by_loss = heapq.nlargest(SHOWN, [*found.by_loss, row], key=lambda row: _badness(row.loss))
                found.by_total = heapq.nlargest(SHOWN, [*found.by_total, row], key=lambda row: _badness(row.total))
        if found.is_cut_short or (time.monotonic() > deadline and found.reached < found.rows):
            found.is_cut_short = True
            break
    if list(map(id, found.by_total)) == list(map(id, found.by_loss)):
        found.by_total = []
    for row in found.by_loss + found.by_total:
        task = _reading(model.task, row.table)
        predict = Predictor(task, CPU, precision=precision, micro_batch_tokens=None)
        row.comparison = compare(task, row.table, list(predict(task.encoder(row.table)).values()))
    return found


def _sample(corpus: Corpus, task: Task) -> Iterator[tuple[Piece, int, np.ndarray, pa.Table]]:
    """For each table: its piece, the piece's first row in the data, and the chosen rows with their places in it."""
    source, names = corpus.source, corpus.real_names(task.encoder.columns)
    chosen, start = np.sort(np.random.default_rng(0).choice(source.rows, min(source.rows, MOST_ROWS), False)), 0
    for piece in source.pieces:
        mine, first = chosen[(chosen >= start) & (chosen < start + piece.rows)] - start, 0
        for table in piece.tables(list(names.values())) if len(mine) else ():
            indices = mine[(mine >= first) & (mine < first + len(table))]
            yield piece, start, indices, renamed(table.take(indices - first), names)
            first += len(table)
        start += piece.rows


def _reading(task: Task, table: pa.Table) -> Task:
    """The task with ids for the labels that only this table has, and with its predicted symbols left as text."""

    def adapted(target: Field) -> Field:
        if isinstance(target, Labels) and len(table):
            present = set(target.read(table).leaves.unique().to_pylist())
            target = replace(target, unseen=tuple(sorted(present - {*target.vocabulary, target.ignore})))
        return replace(target, value_type="string") if isinstance(target, Symbols) else target

    return replace(task, targets=map_leaves(adapted, task.targets))


def _losses(runner: Runner, row: Batch) -> tuple[float, float] | None:
    """The mean and the sum, or None if no target counts."""
    task = runner.task
    target = task.without_unseen(task.targets_of(row))
    if not (count := loss_count(task.criterion, target)).any():
        return None
    with torch.no_grad(), runner.computing(row, {}, {}) as inputs:
        total = loss_total(task.criterion, task.model(inputs), target)
    return float(mean_loss(total, count)), float(total.sum())


def _badness(loss: float) -> float:
    return math.inf if math.isnan(loss) else loss
