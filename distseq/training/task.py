"""Task: a model, a criterion and the columns they work on."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from distseq.data.encoding import Batch, Encoder
from distseq.data.fields import IGNORED, Field, Floats, Labels
from distseq.data.loader import RowLoader
from distseq.data.shards import Shards
from distseq.data.streams import StreamLoader
from distseq.errors import InputError
from distseq.group import Group
from distseq.nn.tables import is_table, leaves, map_leaves
from distseq.ragged import Ragged
from distseq.training.adam import adam
from distseq.training.decoding import check_binary_targets, decode
from distseq.training.metrics import Accuracy, Mean, Metric, flat
from distseq.training.schedules import Horizon

CPU = torch.device("cpu")


@dataclass(kw_only=True)
class Task:
    """What a task function returns. `inputs` and `targets` are each a field, or a list or dict of fields.

    The trainer computes `criterion(model(inputs), targets)`, with a tensor or Ragged in the place of each field.
    """

    model: torch.nn.Module
    criterion: Any
    inputs: Any
    targets: Any
    metrics: Mapping[str, Any] | None = None  # Metrics, or functions for Mean. Unset: accuracy, for one field of labels
    decode: Callable[[Any], Any] | None = None  # output -> predicted ids or numbers. Unset: the criterion's, or argmax
    aligned: bool = True  # whether a target has a step for each step of an input
    in_step: Sequence[Sequence[Field]] = ()  # groups of inputs that a row must give the same steps, shallowest first
    streams: int | None = None  # join the rows into this many streams, and carry recurrent state from step to step
    optimizer: Callable[[Iterable[torch.nn.Parameter]], Optimizer] = adam
    schedule: Callable[[Optimizer, Horizon], LRScheduler] | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)  # run options, unless the caller gives them

    def __post_init__(self) -> None:
        self._check_fields()
        if self.metrics is None:
            self.metrics = {"accuracy": Accuracy()} if isinstance(self.targets, Labels) and self.aligned else {}
        if not isinstance(self.metrics, Mapping) or "loss" in self.metrics:
            raise InputError("a Task's metrics must be a dict by name, and the name 'loss' is taken")
        self._check_callables(self.metrics)
        self.metrics = {name: one if isinstance(one, Metric) else Mean(one) for name, one in self.metrics.items()}
        for metric in self.metrics.values():
            metric.check(self.targets)
        check_binary_targets(self.criterion, self.targets)

    def _check_callables(self, metrics: Mapping[str, Any]) -> None:
        for part in (self.model, self.criterion, *metrics.values()):
            if isinstance(part, type):
                raise InputError(f"a Task takes instances, not classes: write {part.__name__}(...)")
        if is_table(self.criterion):
            raise InputError("a Task has one criterion; combine several with nn.ParallelCriterion")
        try:
            inspect.signature(self.model.forward).bind(None)
        except (TypeError, AttributeError):
            raise InputError(
                "the model must be a module whose forward takes one argument, shaped like the Task's inputs; "
                "for several: def forward(self, inputs): a, b = inputs"
            ) from None
        except ValueError:  # scripted modules have no signature
            pass

    def _check_fields(self) -> None:
        for name in ("inputs", "targets"):
            found = leaves(getattr(self, name))
            if not found or not all(isinstance(leaf, Field) for leaf in found):
                raise InputError(
                    f"a Task's {name} must be fields such as data.tokens(...), got {getattr(self, name)!r}"
                )
        if self.streams is not None and (self.streams < 1 or not self.aligned or {f.depth for f in self.fields} != {1}):
            raise InputError(
                "streams must be at least 1, and needs inputs and targets that are aligned, flat sequences"
            )

    @cached_property
    def network(self) -> torch.nn.Module:
        """Everything that has weights: the model, and the criterion if it is a module."""
        parts = {"model": self.model, "criterion": self.criterion}
        return torch.nn.ModuleDict({name: part for name, part in parts.items() if isinstance(part, torch.nn.Module)})

    @property
    def fields(self) -> list[Field]:
        return leaves([self.inputs, self.targets])

    @property
    def encoder(self) -> Encoder:
        inputs, targets = tuple(leaves(self.inputs)), tuple(leaves(self.targets))
        return Encoder(inputs, targets, self.aligned, self.streams is not None, tuple(map(tuple, self.in_step)))

    def loader(self, shards: Shards, group: Group, *, batch_tokens: int, seed: int = 0) -> RowLoader | StreamLoader:
        if self.streams is None:
            return RowLoader(shards, group, batch_tokens=batch_tokens, seed=seed)
        return StreamLoader(shards, group, batch_tokens=batch_tokens, streams=self.streams)

    def inputs_of(self, batch: Batch, device: torch.device = CPU) -> Any:
        return self._fill(self.inputs, batch.values, device)

    def targets_of(self, batch: Batch, device: torch.device = CPU) -> Any:
        return self._fill(self.targets, batch.values[len(leaves(self.inputs)) :], device)

    def without_unseen(self, targets: Any) -> Any:
        """For the loss, which has no class for a label that training never saw."""
        fields = iter(leaves(self.targets))

        def mask(target: Tensor | Ragged) -> Tensor | Ragged:
            if not (isinstance(labels := next(fields), Labels) and labels.unseen):
                return target
            masked = flat(target).masked_fill(flat(target) >= len(labels), IGNORED)
            return target.with_flat(masked) if isinstance(target, Ragged) else masked

        return map_leaves(mask, targets)

    def predictions(self, output: Any) -> Any:
        """Ids or scaled numbers, in the shape of the targets."""
        return self.decode(output) if self.decode else decode(self.criterion, output, self.targets)

    def _fill(self, fields: Any, values: list[Tensor | Ragged], device: torch.device) -> Any:
        weights = next(self.network.parameters(), None)
        float_type = torch.float64 if weights is not None and weights.dtype == torch.float64 else torch.float32
        remaining = iter(values)

        def take(field: Field) -> Tensor | Ragged:
            value = next(remaining).pin_memory() if device.type == "cuda" else next(remaining)
            return value.to(device, float_type if isinstance(field, Floats) else torch.int64, non_blocking=True)

        return map_leaves(take, fields)
