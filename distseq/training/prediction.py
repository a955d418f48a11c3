"""Encoded rows in, predicted values out."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import torch

from distseq.data.encoding import Batch
from distseq.data.fields import Field
from distseq.data.plan import pack
from distseq.nn.tables import leaves, matched
from distseq.ragged import Ragged
from distseq.training.evaluation import MIN_BATCH_TOKENS
from distseq.training.metrics import flat
from distseq.training.runner import Runner
from distseq.training.task import Task


class Predictor:
    def __init__(self, task: Task, device: torch.device, *, precision: str, micro_batch_tokens: int | None) -> None:
        self.task, self.runner = task, Runner(task, device, precision=precision, micro_batch_tokens=micro_batch_tokens)
        task.network.eval()

    def __call__(self, encoded: pa.Table) -> dict[str, pa.Array]:
        """A column for each target, in the order of the rows."""
        rows = Batch.from_table(encoded, np.arange(len(encoded)))
        by_length = rows.sizes.argsort(kind="stable")
        batches = pack(by_length, rows.sizes, self.runner.micro_batch_tokens or MIN_BATCH_TOKENS)
        parts = [part for places in batches for part in self.runner.over(rows[places], self._predict)]
        columns = (pa.concat_arrays(column).take(by_length.argsort()) for column in zip(*parts, strict=True))
        return dict(zip(prediction_names(self.task), columns, strict=True))

    def _predict(self, parts: list[Batch]) -> list[list[pa.Array]]:
        results = []
        for part in parts:
            with torch.no_grad(), self.runner.computing(part, {}, {}) as inputs:
                predicted = matched(self.task.targets, self.task.predictions(self.task.model(inputs)), "the prediction")
            results.append([_values(*pair) for pair in zip(leaves(self.task.targets), predicted, strict=True)])
        return results


def prediction_names(task: Task) -> list[str]:
    fields = leaves(task.targets)
    if len(fields) == 1:
        return ["prediction"]
    is_keyed = isinstance(task.targets, dict) and len(task.targets) == len(fields)
    names = list(task.targets) if is_keyed else [field.columns[0] for field in fields]
    return [f"prediction_{name if names.count(name) == 1 else place}" for place, name in enumerate(names)]


def _values(field: Field, predicted: Any) -> pa.Array:
    lengths = tuple(layout.lengths.numpy() for layout in predicted.layouts) if isinstance(predicted, Ragged) else ()
    numbers = flat(predicted)
    return field.decode(lengths, (numbers.double() if numbers.is_floating_point() else numbers).numpy(force=True))
