"""Predictions for a Spark DataFrame or a Ray Dataset, computed by its own workers when it is used."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from distseq.api.model import Model, check_free
from distseq.cluster.frames import Frame
from distseq.data.fields import Field
from distseq.data.nested import BadRow
from distseq.data.sources import open_source
from distseq.data.sources.source import find_column
from distseq.data.sources.types import plain_type
from distseq.nn.tables import leaves
from distseq.options import Resources
from distseq.training.engine import tune_process
from distseq.training.prediction import prediction_names
from distseq.training.runner import local_device


def predict_lazily(model: Model, frame: Frame, resources: Resources) -> Any:
    types = map(_predicted_type, leaves(model.task.targets))
    added = pa.schema(zip(prediction_names(model.task), types, strict=True))
    annotator = _Annotator(model, resources, frame.name, added)
    if (columns := frame.columns) is not None:
        annotator.real_names(columns)
    return frame.annotated(annotator, added, resources)


@dataclass(frozen=True)
class _Annotator:
    model: Model
    resources: Resources
    where: str
    added: pa.Schema

    def real_names(self, columns: Iterable[str]) -> dict[str, str]:
        names, task = list(columns), self.model.task
        check_free(task, names, self.where)
        return {name: find_column(name, names, self.where) for field in task.encoder.inputs for name in field.columns}

    @cached_property
    def _predict(self) -> Any:
        tune_process(self.resources.cpus_per_worker or 1)
        return self.model.predictor(self.resources)(local_device(self.resources.device))

    def __call__(self, columns: Mapping[str, Any]) -> pa.Table:
        source = open_source({name: columns[real] for name, real in self.real_names(columns).items()})
        return pa.concat_tables(map(self._predictions, source.tables())).cast(self.added)

    def _predictions(self, table: pa.Table) -> pa.Table:
        try:
            encoded = replace(self.model.task.encoder, targets=())(table)
        except BadRow as bad:  # a worker does not know where its rows stand in the frame
            raise bad.at(f"{self.where}, the row {str(table.slice(bad.row, 1).to_pylist()[0])[:100]}") from None
        return pa.table(self._predict(encoded))


def _predicted_type(field: Field) -> pa.DataType:
    nothing = np.zeros(0, np.int64)
    return plain_type(field.decode((nothing,) * field.depth, nothing).type)
