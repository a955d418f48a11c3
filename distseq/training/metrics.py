"""Metrics as sums over rows, so that they come out the same however rows fall across batches and workers."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import UnionType
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from distseq.data.fields import IGNORED, Floats, Ids, Symbols
from distseq.errors import InputError
from distseq.nn import CTC
from distseq.nn.tables import is_table
from distseq.ragged import Ragged


@dataclass
class Scored:
    """One batch after the model has run. With several targets, each member is a table like the task's targets."""

    output: Any
    target: Any
    field: Any
    loss_total: Tensor
    decode: Callable[[], Any]

    @cached_property
    def prediction(self) -> Any:
        return self.decode()

    def part(self, key: int | str | None) -> Scored:
        if key is None:
            return self
        return Scored(
            self.output[key], self.target[key], self.field[key], self.loss_total, lambda: self.prediction[key]
        )


@dataclass(frozen=True, kw_only=True)
class Metric(ABC):
    on: int | str | None = None  # which target, when there are several
    higher_is_better: ClassVar[bool] = True
    field_type: ClassVar[type | UnionType] = object  # what its target must be

    def check(self, targets: Any) -> None:
        """Refuses a task's targets that this metric cannot score, before any training."""
        name = type(self).__name__
        keys = list(targets) if isinstance(targets, dict) else [*range(len(targets))] if is_table(targets) else []
        if self.on is not None and self.on not in keys:
            raise InputError(f"{name} has on={self.on!r}, but the keys of the task's targets are {keys}")
        if not isinstance(field := targets if self.on is None else targets[self.on], self.field_type):
            hint = f"choose one of {keys} with on=" if is_table(field) else f"it is {type(field).__name__}"
            raise InputError(f"{name} cannot score this target: {hint}")

    @abstractmethod
    def tally(self, batch: Scored) -> Sequence[float | Tensor]:
        """Numbers that add up over batches."""

    def value(self, totals: Sequence[float]) -> float:
        return totals[0] / totals[1] if totals[1] else float("nan")


@dataclass(frozen=True, kw_only=True)
class Accuracy(Metric):
    """The share of targets predicted exactly. Ignored ones count nowhere; labels unseen in training are errors."""

    field_type = Symbols | Ids

    def tally(self, batch: Scored) -> Sequence[Tensor]:
        target, prediction = flat(batch.target), flat(batch.prediction)
        if prediction.shape != target.shape:
            raise InputError(
                f"the prediction has shape {list(prediction.shape)}, but the target {list(target.shape)}; "
                "give the model a score for each class, or the Task a decode function"
            )
        return (prediction == target).sum(), (target != IGNORED).sum()


@dataclass(frozen=True, kw_only=True)
class Perplexity(Metric):
    """The exponential of the loss for each target, for a criterion that is a cross-entropy."""

    higher_is_better: ClassVar[bool] = False
    field_type = Symbols | Ids

    def check(self, targets: Any) -> None:
        if is_table(targets):
            raise InputError("Perplexity comes from the whole loss, so it needs a task with one target")
        super().check(targets)

    def tally(self, batch: Scored) -> Sequence[Tensor]:
        return batch.loss_total.sum(), (flat(batch.target) != IGNORED).sum()

    def value(self, totals: Sequence[float]) -> float:
        return float(torch.tensor(super().value(totals), dtype=torch.float64).exp())  # infinite on overflow


@dataclass(frozen=True, kw_only=True)
class SpanF1(Metric):
    """The F1 of spans with the right type and both ends right, as conlleval and seqeval's default mode count them.

    Tags may be IOB1, IOB2, BIOES or BILOU; a tag with no prefix continues a span of its own name. Ignored steps are
    left out, so a span goes on across them.
    """

    field_type = Symbols

    def tally(self, batch: Scored) -> Sequence[float]:
        target, prediction = _sequences(self, batch)
        is_real = target.flat.numpy() != IGNORED
        rows = target.layout.row_ids.numpy()[is_real]
        gold, found = (_spans(tags.flat.numpy()[is_real], rows, batch.field.names) for tags in (target, prediction))
        _, in_gold, in_found = np.intersect1d(gold[0], found[0], assume_unique=True, return_indices=True)
        right = (gold[:, in_gold] == found[:, in_found]).all(0).sum()
        return 2 * right, gold.shape[1] + found.shape[1]

    def value(self, totals: Sequence[float]) -> float:
        return totals[0] / totals[1] if totals[1] else 0.0


@dataclass(frozen=True, kw_only=True)
class ErrorRate(Metric):
    """Of "tokens": the edit distance over the targets' length, which can pass 1. Of "sequences": the share with any."""

    of: Literal["tokens", "sequences"] = "tokens"
    higher_is_better: ClassVar[bool] = False
    field_type = Symbols | Ids

    def __post_init__(self) -> None:
        if self.of not in ("tokens", "sequences"):
            raise InputError(f"of must be 'tokens' or 'sequences', got {self.of!r}")

    def tally(self, batch: Scored) -> Sequence[float]:
        target, prediction = _sequences(self, batch)
        is_real = target.flat != IGNORED
        target = Ragged(target.flat[is_real], target.layout.row_ids[is_real].bincount(minlength=len(target)))
        edits = _edit_distances(prediction, target)
        return (edits.sum(), len(target.flat)) if self.of == "tokens" else (int(np.count_nonzero(edits)), len(target))


@dataclass(frozen=True, kw_only=True)
class ImpossibleRows(Metric):
    """How many rows have too few output steps for CTC to spell their target, and so add nothing to its loss."""

    higher_is_better: ClassVar[bool] = False
    field_type = Symbols | Ids

    def tally(self, batch: Scored) -> Sequence[Tensor]:
        known = batch.target.flat.masked_fill(batch.target.flat >= len(batch.field), IGNORED)
        return [CTC().infeasible(batch.output, batch.target.with_flat(known)).sum()]

    def value(self, totals: Sequence[float]) -> float:
        return totals[0]


@dataclass(frozen=True, kw_only=True)
class MeanError(Metric):
    """The mean absolute error of a field of floats, in the column's own units."""

    higher_is_better: ClassVar[bool] = False
    field_type = Floats

    def tally(self, batch: Scored) -> Sequence[float | Tensor]:
        target = flat(batch.target).cpu().double()
        errors = (flat(batch.prediction).cpu().reshape(target.shape) - target).abs()
        return (errors * target.new_tensor(batch.field.scale)).sum(), errors.numel()


@dataclass(frozen=True)
class Mean(Metric):
    """The mean of `function(output, target)`, which gives a value for each row or each step.

    Like a criterion, it gets flat tensors if the output has a step for each of the target's, less the ignored ones.
    """

    function: Callable[[Any, Any], Tensor | Ragged]
    lower_is_better: bool = False

    @property
    def higher_is_better(self) -> bool:  # type: ignore[override]
        return not self.lower_is_better

    def tally(self, batch: Scored) -> Sequence[float | Tensor]:
        output, target = batch.output, batch.target
        if isinstance(output, Ragged) and isinstance(target, Ragged) and output.layouts == target.layouts:
            output, target = output.flat, target.flat
        if isinstance(output, Tensor) and isinstance(target, Tensor):
            if target.shape == (*output.shape, 1):
                target = target.squeeze(-1)  # torch would broadcast [n] against [n, 1]
            elif target.dim() == 1 and not target.is_floating_point():
                output, target = output[target != IGNORED], target[target != IGNORED]
        values = flat(self.function(output, target))
        if not isinstance(values, Tensor) or not values.dim():
            raise ValueError("a metric function must return a value for each row or step, not their mean")
        return values.sum(dtype=torch.float64), values.numel()


def flat(value: Tensor | Ragged) -> Tensor:
    return value.flat if isinstance(value, Ragged) else value


def _sequences(metric: Metric, batch: Scored) -> tuple[Ragged, Ragged]:
    """The innermost rows of the target and the prediction, on the host."""
    if not all(isinstance(ids, Ragged) and ids.flat.dim() == 1 for ids in (batch.target, batch.prediction)):
        raise InputError(f"{type(metric).__name__} needs a sequence of labels in each row, and one predicted")
    return batch.target.innermost.to("cpu"), batch.prediction.innermost.to("cpu")


def _spans(tags: np.ndarray, rows: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """[3, spans]: the first step, the last step and the type of each."""
    parts = [(name[0], name[2:]) if re.fullmatch("O|[BIESLU](-.*)?", name) else ("I", name) for name in names]
    prefixes, type_names = np.array(parts).T
    types = np.unique(type_names, return_inverse=True)[1][tags]
    is_inside, opens, closes = (np.isin(prefixes, list(letters))[tags] for letters in ("BIESLU", "BSU", "ESLUO"))
    is_cut = np.ones(len(tags) + 1, bool)  # before each step, and after the last
    is_cut[1:-1] = closes[:-1] | (opens | ~is_inside)[1:] | (types[:-1] != types[1:]) | (rows[:-1] != rows[1:])
    firsts, lasts = np.flatnonzero(is_inside & is_cut[:-1]), np.flatnonzero(is_inside & is_cut[1:])
    return np.stack([firsts, lasts, types[firsts]])


def _edit_distances(first: Ragged, second: Ragged) -> np.ndarray:
    """[rows]: Levenshtein's table, a line at a time for all the rows of `first` that are still that long."""
    order = first.lengths.argsort(descending=True).numpy()
    ours, theirs = first[order].to_padded().numpy(), second[order].to_padded().numpy()
    lengths, columns = first.lengths.numpy()[order], np.arange(theirs.shape[1] + 1)
    lines = np.tile(columns, (len(order), 1))
    for step in range(ours.shape[1]):
        line = lines[: np.count_nonzero(lengths > step)]
        differs = ours[: len(line), step, None] != theirs[: len(line)]
        line[:, 1:] = np.minimum(line[:, 1:] + 1, line[:, :-1] + differs)
        line[:, 0] += 1
        line[:] = np.minimum.accumulate(line - columns, axis=1) + columns  # any number of insertions
    distances: np.ndarray = lines[order.argsort(), second.lengths.numpy()]
    return distances
