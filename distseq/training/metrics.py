"""Metrics as sums over rows, so that they come out the same however rows fall across batches and workers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from distseq.data.fields import IGNORED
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

    @abstractmethod
    def tally(self, batch: Scored) -> Sequence[float | Tensor]:
        """Numbers that add up over batches."""

    def value(self, totals: Sequence[float]) -> float:
        return totals[0] / totals[1] if totals[1] else float("nan")


@dataclass(frozen=True, kw_only=True)
class Accuracy(Metric):
    """The share of targets predicted exactly. Ignored ones count nowhere; labels unseen in training are errors."""

    def tally(self, batch: Scored) -> Sequence[Tensor]:
        target = flat(batch.target)
        return (flat(batch.prediction) == target).sum(), (target != IGNORED).sum()


@dataclass(frozen=True, kw_only=True)
class Perplexity(Metric):
    """The exponential of the loss for each target, for a criterion that is a cross-entropy."""

    higher_is_better: ClassVar[bool] = False

    def tally(self, batch: Scored) -> Sequence[Tensor]:
        return batch.loss_total.sum(), (flat(batch.target) != IGNORED).sum()

    def value(self, totals: Sequence[float]) -> float:
        return float(torch.tensor(super().value(totals), dtype=torch.float64).exp())  # infinite on overflow


@dataclass(frozen=True)
class Mean(Metric):
    """The mean of `function(output, target)`, which gives a value for each row or each step."""

    function: Callable[[Any, Any], Tensor | Ragged]
    lower_is_better: bool = False

    @property
    def higher_is_better(self) -> bool:  # type: ignore[override]
        return not self.lower_is_better

    def tally(self, batch: Scored) -> Sequence[float | Tensor]:
        values = flat(self.function(batch.output, batch.target))
        if not isinstance(values, Tensor) or not values.dim():
            raise ValueError("a metric function must return a value for each row or step, not their mean")
        return values.sum(dtype=torch.float64), values.numel()


def flat(value: Tensor | Ragged) -> Tensor:
    return value.flat if isinstance(value, Ragged) else value
